// Decoding and fitting many images on several cores.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "image/resize/kernel.h"
#include "image/rule.h"
#include "image/status.h"
#include "io/file.h"

namespace pylatent::image {

constexpr int64_t kMaxFileBytes = 1 << 30;

// The version of libjpeg-turbo that this was built with, or empty if there was none.
std::string_view libjpeg_version();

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
};

// An image file's bytes, or its path with a NUL after it.
struct Item {
  std::string_view text;
  bool is_path;
};

// What was found out about each item.
struct Results {
  Status* statuses;
  int64_t* shapes;        // its H and W once fitted, if it is a JPEG that can be fitted
  io::Version* versions;  // if it is a path, and was read
};

// Decodes the items from `first` on, and returns how far it came. It stops early after a fraction
// of a second, so that the caller can attend to Ctrl-C. An image of another shape than the batch's
// is left for Pillow.
int64_t decode_images(const Item* items, int64_t first, bool upright, const Batch& batch,
                      const Results& results);

// Fits images that are in memory, with strides in bytes. Returns false if any does not come to the
// batch's shape.
bool fit_images(const uint8_t* images, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                const Batch& batch);

}  // namespace pylatent::image
