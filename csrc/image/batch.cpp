#include "image/batch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>

#include "common/threads.h"
#include "image/resize/resize.h"

#ifdef PYLATENT_LIBJPEG
#include "image/jpeg/jpeg.h"
#endif

namespace pylatent::image {
namespace {

// Returns the steps for an image of the batch, or nothing if it cannot be fitted.
std::optional<Steps> steps_of(const Source& source, const Batch& batch, int64_t image) {
  int64_t rows = source.rows, columns = source.columns;
  if (source.is_transposed()) std::swap(rows, columns);
  const Box crop = batch.crops.box(image, rows, columns);
  if (!crop.is_inside(rows, columns)) return {};
  Steps steps = steps_for(batch.rule, crop.height, crop.width);
  if (problem_of(steps, crop.height, crop.width) != Problem::none) return {};
  steps.before.top += crop.top, steps.before.left += crop.left;
  return steps;
}

bool fit_into(const Batch& batch, int64_t image, Source& source, const Steps& steps,
              Resizer& resizer) {
  const auto [count, height, width, channels] = batch.shape;
  const bool can_convert = channels == source.channels || channels * source.channels == 3;
  if (steps.after.height != height || steps.after.width != width || !can_convert) return false;
  resizer.fit(source, batch.rule, steps, channels, batch.out + image * height * width * channels);
  return true;
}

#ifdef PYLATENT_LIBJPEG
constexpr std::string_view kSignature = "\xff\xd8\xff";
constexpr auto kTimeSlice = std::chrono::milliseconds(500);

// The memory of one thread's work.
class Decoder {
 public:
  Decoder(const Batch& batch, const Results& results, bool upright)
      : batch_(batch), results_(results), upright_(upright), resizer_(batch.kernel) {}

  Status decode(const Item& item, int64_t image) try {
    const std::string_view file =
        item.is_path ? read(item.text, results_.versions[image]) : item.text;
    if (file.substr(0, kSignature.size()) != kSignature) return Status::for_pillow;
    JpegSource source(file, upright_, huffman_);
    const std::optional<Steps> steps = steps_of(source, batch_, image);
    if (!steps) return Status::for_pillow;
    results_.shapes[2 * image] = steps->after.height;
    results_.shapes[2 * image + 1] = steps->after.width;
    if (!fit_into(batch_, image, source, *steps, resizer_)) return Status::for_pillow;
    source.finish();
    return Status::done;
  } catch (Status status) {
    return status;
  } catch (const std::exception&) {  // of the file system or of memory, which Python can report
    return Status::for_pillow;
  }

 private:
  // Returns nothing of a long file that is no JPEG, since Python reads that again.
  std::string_view read(std::string_view path, io::Version& version) {
    constexpr int64_t kLong = 64 << 10;
    if (path.find('\0') != path.npos) return {};
    const io::File file(path.data(), kMaxFileBytes);
    uint8_t start[kSignature.size()] = {};
    if (file.size() > kLong) {
      io::read_range(file.descriptor(), 0, sizeof start, start);
      if (std::memcmp(start, kSignature.data(), sizeof start)) return {};
    }
    uint8_t* bytes = bytes_.reserve(file.size());
    version = file.read(bytes);
    return {reinterpret_cast<const char*>(bytes), size_t(file.size())};
  }

  const Batch& batch_;
  const Results& results_;
  const bool upright_;
  Scratch bytes_;
  HuffmanDecoder huffman_;
  Resizer resizer_;
};
#endif

}  // namespace

Box Crops::box(int64_t image, int64_t rows, int64_t columns) const {
  if (ids) return random_crop(Draws(seed, epoch, ids[image]), least_area, most_area, rows, columns);
  if (!corners) return {0, 0, rows, columns};
  const int64_t* own = corners + 4 * image;
  return {own[0], own[1], own[2] - own[0], own[3] - own[1]};
}

#ifdef PYLATENT_LIBJPEG
#define TEXT(words) #words
#define TEXT_OF(macro) TEXT(macro)
std::string_view libjpeg_version() { return TEXT_OF(LIBJPEG_TURBO_VERSION); }

int64_t decode_images(const Item* items, int64_t first, bool upright, const Batch& batch,
                      const Results& results) {
  const int64_t count = batch.shape[0];
  const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
  std::atomic<int64_t> next{first};
  run_parts(std::clamp<int64_t>(count - first, 1, batch.threads), [&](int) {
    const std::unique_ptr<Decoder> decoder(new (std::nothrow) Decoder(batch, results, upright));
    for (int64_t image; (image = next++) < count;) {
      results.statuses[image] = decoder ? decoder->decode(items[image], image) : Status::for_pillow;
      if (std::chrono::steady_clock::now() > deadline) break;
    }
  });
  return std::min(next.load(), count);
}
#else
std::string_view libjpeg_version() { return {}; }

int64_t decode_images(const Item*, int64_t, bool, const Batch& batch, const Results& results) {
  std::fill_n(results.statuses, batch.shape[0], Status::for_pillow);
  return batch.shape[0];
}
#endif

bool fit_images(const uint8_t* images, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                const Batch& batch) {
  // Less than this is fitted sooner than a thread wakes.
  constexpr int64_t kPixelsPerThread = 64 << 10;
  const int64_t count = shape[0];
  const int64_t pixels = count * (shape[1] * shape[2] + batch.shape[1] * batch.shape[2]);
  const int parts =
      std::clamp<int64_t>(std::min(count, pixels / kPixelsPerThread), 1, batch.threads);
  std::atomic<bool> all_fit{true}, has_memory{true};
  run_parts(parts, [&](int part) {
    try {
      Resizer resizer(batch.kernel);
      for (int64_t image = count * part / parts; image < count * (part + 1) / parts; ++image) {
        ArraySource source(images + image * strides[0], {shape[1], shape[2], shape[3]},
                           {strides[1], strides[2], strides[3]});
        const std::optional<Steps> steps = steps_of(source, batch, image);
        if (!steps || !fit_into(batch, image, source, *steps, resizer)) all_fit = false;
      }
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
  });
  if (!has_memory) throw std::bad_alloc();
  return all_fit;
}

}  // namespace pylatent::image
