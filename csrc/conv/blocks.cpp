#include "conv/blocks.h"

#include <numeric>

#include "common/threads.h"

namespace pylatent::conv {

float* scratch_memory(int64_t floats) {
  thread_local Buffer memory(nullptr, std::free);
  thread_local int64_t size = 0;
#ifdef __SANITIZE_ADDRESS__
  size = 0;  // no slack for a stray access to hide in
#endif
  if (floats > size) memory = zeros(floats), size = floats;
  return memory.get();
}

Blocks::Blocks(int images, int64_t image_rows, int most_rows, int unit, int threads, bool by_image)
    : runs(by_image ? images : 1),
      run_rows(image_rows * (by_image ? 1 : images)),
      units(ceil_div(run_rows, unit)),
      per_run(ceil_div(units, most_rows / unit)),
      unit(unit) {
  if (const int parts = by_image ? 2 : threads; per_run > parts)
    per_run = std::min(ceil_div(per_run, parts) * parts, units);
  rows = std::min(ceil_div(units, per_run) * unit, run_rows);
}

Rows Blocks::operator[](int64_t number) const {
  const auto start = [&](int64_t n) {
    return std::min(ceil_div(units * n, per_run) * unit, run_rows);
  };
  const int64_t own = number % per_run;
  return {number / per_run * run_rows + start(own), int(start(own + 1) - start(own))};
}

void Spans::add(const void* start, int64_t bytes) {
  if (bytes <= 0 || count_ == int(std::size(spans_))) return;
  spans_[count_++] = {start, bytes};
  bytes_ += bytes;
}

Lookahead Spans::over(int64_t steps) {
  constexpr int kMostLines = 32;  // more at once would stall the products
  // A quarter more than an even share, since each span's last step is short.
  return {spans_, spans_ + count_,
          int(std::min<int64_t>(bytes_ / 64 * 5 / 4 / steps + 1, kMostLines))};
}

void share(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& work) {
  const int parts = std::clamp<int64_t>(count, 1, threads);
  run_parts(parts, [&](int part) { work(count * part / parts, count * (part + 1) / parts); });
}

void run_blocks(const Layer& layer, const Call& call, const Blocks& blocks, int64_t scratch_floats,
                const std::function<void(const Task&)>& work) {
  const int outputs = layer.outputs, width = layer.kernel.columns;
  const int64_t count = blocks.count(), panels = ceil_div(outputs, width);
  // Few blocks are also split by columns. Each thread then prepares the block's input for itself.
  const int64_t splits = count >= 8 * call.threads
                             ? 1
                             : std::min(panels, call.threads / std::gcd(count, call.threads));
  const int64_t tasks = count * splits, parts = std::min<int64_t>(call.threads, tasks);
  scratch_floats = ceil_div(scratch_floats, kLine) * kLine;
  float* scratch = scratch_memory(parts * scratch_floats);
  std::vector<float> sums(call.moments ? count * 2 * outputs : 0);
  std::vector<Moments> moments;
  for (size_t at = 0; at < sums.size(); at += 2 * outputs)
    moments.push_back({&sums[at], &sums[at + outputs], 0});
  run_parts(parts, [&](int part) {
    const int64_t last = tasks * (part + 1) / parts;
    for (int64_t number = tasks * part / parts; number < last; ++number) {
      const int64_t block = number % count, split = number / count;
      const Range columns{int(panels * split / splits * width),
                          std::min<int>(panels * (split + 1) / splits * width, outputs)};
      Moments own{};
      if (call.moments) own = {moments[block].mean, moments[block].squares, 0};
      work({blocks[block], number + 1 < last ? blocks[(block + 1) % count] : Rows{}, columns,
            scratch + part * scratch_floats, call.moments ? &own : nullptr});
      if (call.moments && split == 0) moments[block].count = own.count;
    }
  });
  for (int64_t image = 0; call.moments && image < call.input.count; ++image)
    join_moments(&moments[image * blocks.per_run], blocks.per_run, outputs,
                 call.moments + image * 2 * outputs);
}

void add_pixels(const Kernel& kernel, const float* first, int64_t count, int channels,
                Range columns, Moments& moments) {
  constexpr int kAtOnce = 8;  // as many as the first cache has ways
  for (int64_t done = 0; done < count; done += kAtOnce) {
    const float* pixels[kAtOnce];
    const int some = std::min<int64_t>(kAtOnce, count - done);
    for (int i = 0; i < some; ++i) pixels[i] = first + (done + i) * channels;
    kernel.add_moments(pixels, some, columns, moments);
  }
}

void join_moments(const Moments* parts, int64_t count, int channels, double* moments) {
  double *mean = moments, *variance = moments + channels, pixels = 0;
  std::fill_n(moments, 2 * channels, 0);
  for (const Moments* part = parts; part < parts + count; ++part) {
    pixels += part->count;
    for (int c = 0; c < channels; ++c) mean[c] += double(part->count) * part->mean[c];
  }
  for (int c = 0; c < channels; ++c) mean[c] /= pixels;
  for (const Moments* part = parts; part < parts + count; ++part) {
    for (int c = 0; c < channels; ++c) {
      const double change = part->mean[c] - mean[c];
      variance[c] += part->squares[c] + part->count * change * change;
    }
  }
  for (int c = 0; c < channels; ++c) variance[c] /= pixels;
}

}  // namespace pylatent::conv
