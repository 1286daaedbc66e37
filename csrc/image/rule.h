// The resize rule: which pixels of an image are kept, and the size that they are brought to.
#pragma once

#include <cstdint>

#include "common/random.h"

namespace pylatent::image {

// In the order of FITS and FILTERS in pylatent/images/fit.py.
enum class Fit { squash, crop, resize_crop, top_left, tf1, resize_crop_floor, adm, buckets };
enum class Filter { nearest, box, bilinear, hamming, bicubic, lanczos };
// Pillow rounds to bytes between its two passes, so their order shows in the last bit.
enum class PassOrder { pillow_12_0, pillow_12_2, pillow_13 };

constexpr int64_t kMaxPixels = 1 << 27;  // of an image before or during fitting

// For Fit::buckets, whose shapes have about the rule's area, and sides that are multiples of
// `step`.
struct Buckets {
  int64_t step = 1, min_side = 1, max_side = 1;
  bool upscale = true;
};

struct Rule {
  int64_t height, width, channels;  // 0 leaves that as it is
  Fit fit;
  Filter filter;
  double crop_fraction;
  bool is_bgr;
  PassOrder order;
  Buckets buckets = {};
};

struct Box {
  int64_t top, left, height, width;

  bool is_inside(int64_t rows, int64_t columns) const {
    return top >= 0 && left >= 0 && height > 0 && width > 0 && height <= rows - top &&
           width <= columns - left;
  }
};

// Every fit is a crop, a resize and a crop.
struct Steps {
  Box before;
  int64_t height, width;
  Box after;
  int halvings = 0;  // how often a box filter halves the image before it is resized
};

enum class Problem { none, too_small, too_narrow };

Steps steps_for(const Rule& rule, int64_t rows, int64_t columns);
Problem problem_of(const Steps& steps, int64_t rows, int64_t columns);
bool starts_along_y(PassOrder order, const Steps& steps);

// A box from the distribution of torchvision's RandomResizedCrop, with its default aspect ratios.
// Its area is a fraction of the image's, between `least` and `most`.
Box random_crop(const Draws& draws, double least, double most, int64_t rows, int64_t columns);

}  // namespace pylatent::image
