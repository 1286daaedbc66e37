#include "image/resize/resize.h"

#include <algorithm>

namespace pylatent::image {
namespace {

// ITU-R 601 luma, as in Pillow's mode L. It works in place.
void to_grey(uint8_t* row, int64_t pixels, bool is_bgr) {
  const uint32_t first = is_bgr ? 7471 : 19595, last = is_bgr ? 19595 : 7471;
  for (int64_t x = 0; x < pixels; ++x)
    row[x] = (row[3 * x] * first + row[3 * x + 1] * 38470 + row[3 * x + 2] * last + 32768) >> 16;
}

// Gathers a dense row from pixels and channels that lie at these distances.
void copy_row(const uint8_t* from, int64_t pixels, int64_t pixel_step, int channels,
              int64_t channel_step, uint8_t* __restrict to) {
  if (pixel_step == channels && (channel_step == 1 || channels == 1)) {
    std::memcpy(to, from, pixels * channels);
  } else if (channels == 3) {
    for (int64_t x = 0; x < pixels; ++x)
      for (int c = 0; c < 3; ++c) to[3 * x + c] = from[x * pixel_step + c * channel_step];
  } else {
    for (int c = 0; c < channels; ++c)
      for (int64_t x = 0; x < pixels; ++x)
        to[x * channels + c] = from[x * pixel_step + c * channel_step];
  }
}

}  // namespace

const std::vector<std::pair<std::string, const Kernel*>>& kernels() {
  static const auto sets = [] {
    std::vector<std::pair<std::string, const Kernel*>> found;
#ifdef PYLATENT_X86
    if (__builtin_cpu_supports("avx512bw")) found.emplace_back("avx512", &avx512_kernel);
    if (__builtin_cpu_supports("avx2")) found.emplace_back("avx2", &avx2_kernel);
#endif
#ifdef PYLATENT_NEON
    found.emplace_back("neon", &neon_kernel);
#endif
    found.emplace_back("portable", &portable_kernel);
    return found;
  }();
  return sets;
}

ArraySource::ArraySource(const uint8_t* pixels, std::array<int64_t, 3> shape,
                         std::array<int64_t, 3> strides)
    : pixels_(pixels), strides_(strides) {
  rows = shape[0], columns = shape[1], channels = shape[2];
}

void ArraySource::read(uint8_t* const* to, int count) {
  for (int row = 0; row < count; ++row)
    copy_row(pixels_ + next_.top++ * strides_[0] + next_.left * strides_[1], next_.width,
             strides_[1], channels, strides_[2], to[row]);
}

void Resizer::fit(Source& source, const Rule& rule, const Steps& steps, int channels,
                  uint8_t* out) {
  if (!steps.halvings) return fit_once(source, rule, steps, channels, out);
  // A pass has read all its input before it writes, so one buffer serves them all.
  const Box half{0, 0, steps.before.height / 2, steps.before.width / 2};
  const int inner = std::min(channels, source.channels);
  uint8_t* pixels = half_.reserve(half.height * half.width * inner);
  Rule halving = rule, rest = rule;
  halving.filter = Filter::box, rest.is_bgr = false;
  fit_once(source, halving, {steps.before, half.height, half.width, half}, inner, pixels);
  ArraySource halved(pixels, {half.height, half.width, inner}, {half.width * inner, inner, 1});
  fit(halved, rest, {half, steps.height, steps.width, steps.after, steps.halvings - 1}, channels,
      out);
}

void Resizer::fit_once(Source& source, const Rule& rule, const Steps& steps, int channels,
                       uint8_t* out) {
  const auto& [before, height, width, after, halvings] = steps;
  Axis down{before.top, before.height, height, after.top, after.height, 0, rule.filter};
  Axis across{before.left, before.width, width, after.left, after.width, 0, rule.filter};
  const int turn = source.orientation;
  if (source.is_transposed()) std::swap(down, across);
  if (turn == 3 || turn == 4 || turn == 6 || turn == 7) down.mirrored_in = source.rows;
  if (turn == 2 || turn == 3 || turn == 7 || turn == 8) across.mirrored_in = source.columns;
  y_.prepare(down), x_.prepare(across);

  const int inner = std::min(channels, source.channels);
  const bool x_first = starts_along_y(rule.order, steps) == source.is_transposed();
  const Rows result = resize(source, rule, x_first, inner);

  const uint8_t* corner = result.first;
  int64_t row_step = result.stride, pixel_step = inner, channel_step = inner > 1;
  if (down.mirrored_in) corner += (down.kept - 1) * row_step, row_step *= -1;
  if (across.mirrored_in) corner += (across.kept - 1) * pixel_step, pixel_step *= -1;
  if (rule.is_bgr) corner += inner - 1, channel_step *= -1;
  if (source.is_transposed()) std::swap(row_step, pixel_step);
  for (int64_t row = 0; row < after.height; ++row)
    copy_row(corner + row * row_step, after.width, pixel_step, channels, channel_step,
             out + row * after.width * channels);
}

// Rows are misaligned on purpose: libjpeg-turbo writes aligned ones with stores that skip the
// cache.
Resizer::Rows Resizer::rows_in(Scratch& scratch, int64_t count, int64_t size) {
  constexpr int64_t kLine = 64, kMisalignment = 8;
  const int64_t stride = (size + kRowSlack + kLine - 1) / kLine * kLine;
  uint8_t* memory = scratch.reserve(count * stride + kLine);
  return {memory + (kMisalignment - reinterpret_cast<uintptr_t>(memory)) % kLine, stride};
}

// Reads a few rows at a time into a ring, which holds the window of the next output row.
Resizer::Rows Resizer::resize(Source& source, const Rule& rule, bool x_first, int channels) {
  const Box region = source.start({y_.start(), x_.start(), y_.span(), x_.span()});
  const Taps y = y_.taps();
  const bool x_before = !x_.only_crops() && x_first, x_after = !x_.only_crops() && !x_first;
  const int64_t read_size = region.width * source.channels,
                fitted_size = x_.taps().outputs * channels;
  const int64_t unwanted = (x_.start() - region.left) * channels;
  const int64_t middle_size = x_after ? x_.span() * channels : fitted_size;
  const int64_t slots = y.count + kRowsAtOnce;
  const Rows strip = rows_in(strip_, kRowsAtOnce, read_size);
  const Rows ring = rows_in(ring_, slots, x_before ? fitted_size : read_size);
  const Rows middle = rows_in(middle_, kRowsAtOnce, middle_size);
  const Rows result = rows_in(result_, y.outputs, fitted_size);
  const uint8_t* from[kRowsAtOnce];
  uint8_t *read[kRowsAtOnce], *to[kRowsAtOnce];
  window_.resize(y.count);

  for (int64_t output = 0, filled = 0; output < y.outputs; ++output) {
    const int64_t first = y.firsts[output], stop = std::min(first + y.count, region.height);
    while (filled < stop) {
      const int count = std::min<int64_t>(kRowsAtOnce, region.height - filled);
      for (int row = 0; row < count; ++row) {
        to[row] = ring[filled++ % slots];
        read[row] = x_before ? strip[row] : to[row];
        from[row] = read[row] + unwanted;
      }
      source.read(read, count);
      if (channels < source.channels)
        for (int row = 0; row < count; ++row) to_grey(read[row], region.width, rule.is_bgr);
      if (x_before) along_x(from, count, channels, to);
    }
    // A tap past the last row has no weight, so it may read any slot.
    for (int64_t tap = 0, slot = first % slots; tap < y.count;
         ++tap, slot = slot + 1 < slots ? slot + 1 : 0)
      window_[tap] = ring[slot] + (x_before ? 0 : unwanted);
    const int waiting = output % kRowsAtOnce + 1;
    uint8_t* blended = x_after ? middle[waiting - 1] : result[output];
    if (y_.only_crops())
      std::memcpy(blended, window_[0], middle_size);
    else
      kernel_.along_y(window_.data(), middle_size, y, output, blended);
    if (x_after && (waiting == kRowsAtOnce || output == y.outputs - 1)) {
      for (int row = 0; row < waiting; ++row)
        from[row] = middle[row], to[row] = result[output + 1 - waiting + row];
      along_x(from, waiting, channels, to);
    }
  }
  return result;
}

void Resizer::along_x(const uint8_t** from, int count, int channels, uint8_t** to) const {
  std::fill(from + count, from + kRowsAtOnce, from[0]);
  std::fill(to + count, to + kRowsAtOnce, to[0]);
  (channels > kMaxVectorChannels ? portable_kernel : kernel_)
      .along_x(from, channels, x_.taps(), to);
}

}  // namespace pylatent::image
