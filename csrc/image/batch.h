// Fitting many images on several cores.
#pragma once

#include <array>
#include <optional>

#include "image/resize/resize.h"
#include "image/rule.h"

namespace pylatent::image {

constexpr int64_t kMaxFileBytes = 1 << 30;

// The part of each upright image that the rule is applied to: given, drawn, or all of it.
struct Crops {
  const int64_t* corners = nullptr;  // top, left, bottom and right of each
  const int64_t* ids = nullptr;
  uint64_t seed = 0, epoch = 0;
  double least_area = 0, most_area = 0;

  Box box(int64_t image, int64_t rows, int64_t columns) const;
};

// Where fitted images go, one after another, and how they get there.
struct Batch {
  Rule rule;
  Crops crops;
  uint8_t* out;
  std::array<int64_t, 4> shape;  // N, H, W, C
  const Kernel& kernel;
  int threads;

  // Returns the steps for one of its images, or nothing if that cannot be fitted.
  std::optional<Steps> steps_of(const Source& source, int64_t image) const;
  // Returns false, and does nothing, if the image does not come to the batch's shape.
  bool fit(int64_t image, Source& source, const Steps& steps, Resizer& resizer) const;
};

// Fits images that are in memory, with strides in bytes. Returns false if any does not come to the
// batch's shape.
bool fit_images(const uint8_t* images, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                const Batch& batch);

}  // namespace pylatent::image
