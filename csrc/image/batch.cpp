#include "image/batch.h"

#include <algorithm>
#include <atomic>

#include "common/threads.h"

namespace pylatent::image {

std::optional<Steps> Batch::steps_of(const Source& source, int64_t image) const {
  int64_t rows = source.rows, columns = source.columns;
  if (source.is_transposed()) std::swap(rows, columns);
  const Box crop = crops.box(image, rows, columns);
  if (!crop.is_inside(rows, columns)) return {};
  Steps steps = steps_for(rule, crop.height, crop.width);
  if (problem_of(steps, crop.height, crop.width) != Problem::none) return {};
  steps.before.top += crop.top, steps.before.left += crop.left;
  return steps;
}

bool Batch::fit(int64_t image, Source& source, const Steps& steps, Resizer& resizer) const {
  const auto [count, height, width, channels] = shape;
  const bool can_convert = channels == source.channels || channels * source.channels == 3;
  if (steps.after.height != height || steps.after.width != width || !can_convert) return false;
  resizer.fit(source, rule, steps, channels, out + image * height * width * channels);
  return true;
}

Box Crops::box(int64_t image, int64_t rows, int64_t columns) const {
  if (ids) return random_crop(Draws(seed, epoch, ids[image]), least_area, most_area, rows, columns);
  if (!corners) return {0, 0, rows, columns};
  const int64_t* own = corners + 4 * image;
  return {own[0], own[1], own[2] - own[0], own[3] - own[1]};
}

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
        const std::optional<Steps> steps = batch.steps_of(source, image);
        if (!steps || !batch.fit(image, source, *steps, resizer)) all_fit = false;
      }
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
  });
  if (!has_memory) throw std::bad_alloc();
  return all_fit;
}

}  // namespace pylatent::image
