#include "image/rule.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace pylatent::image {
namespace {

// Python's int() and round(). A side too long to convert stays too long to be accepted.
int64_t truncated(double side) { return side < 0x1p40 ? static_cast<int64_t>(side) : 1LL << 40; }
int64_t rounded(double side) { return truncated(std::nearbyint(side)); }

// As torchvision's CenterCrop does, this rounds a half to the even side.
Box centred(int64_t height, int64_t width, int64_t rows, int64_t columns) {
  return {rounded((rows - height) / 2.0), rounded((columns - width) / 2.0), height, width};
}

// Resizes the whole image to `tall` by `wide`, and keeps the centre. A half goes up and left.
Steps floored(int64_t rows, int64_t columns, int64_t tall, int64_t wide, int64_t height,
              int64_t width) {
  return {{0, 0, rows, columns},
          tall,
          wide,
          {(tall - height) >> 1, (wide - width) >> 1, height, width}};
}

// The crop of guided-diffusion and DiT.
Steps adm_steps(int64_t side, int64_t rows, int64_t columns) {
  int halvings = 0;
  while (std::min(rows, columns) >> halvings >= 2 * side) ++halvings;
  const double y = rows >> halvings, x = columns >> halvings, scale = side / std::min(y, x);
  Steps steps = floored(rows, columns, rounded(y * scale), rounded(x * scale), side, side);
  steps.halvings = halvings;
  return steps;
}

// The bucket whose aspect ratio is nearest, as kohya's sd-scripts choose it. Of two, the narrower.
Steps nearest_bucket(int64_t area, const Buckets& buckets, int64_t rows, int64_t columns) {
  const auto [step, min_side, max_side, upscale] = buckets;
  const double ratio = double(columns) / rows;
  const auto candidate = [&](int64_t width, int64_t height) {
    const bool is_own = width == columns && height == rows;
    return std::tuple(is_own ? -1 : std::abs(double(width) / height - ratio), width, height);
  };
  const int64_t square = std::max(truncated(std::sqrt(area)) / step, int64_t{1}) * step;
  auto best = candidate(square, square);
  for (int64_t side = min_side; side <= max_side; side += step)
    if (const int64_t other = std::min(area / side / step * step, max_side); other >= min_side)
      best = std::min({best, candidate(side, other), candidate(other, side)});
  const auto [error, width, height] = best;
  const double scale =
      ratio > double(width) / height ? double(height) / rows : double(width) / columns;
  return floored(rows, columns, truncated(rows * scale + 0.5), truncated(columns * scale + 0.5),
                 height, width);
}

// Without upscaling there is no list: an image shrinks to the area, and is cropped to whole steps.
Steps own_bucket(int64_t area, int64_t step, int64_t rows, int64_t columns) {
  const auto to_step = [step](double side) { return truncated(side + 0.5) / step * step; };
  int64_t tall = rows, wide = columns;
  if (rows * columns > area) {
    const double ratio = double(columns) / rows, full_width = std::sqrt(area * ratio);
    const int64_t width = to_step(full_width), height = to_step(area / full_width);
    const double by_width = double(width) / to_step(width / ratio),
                 by_height = double(to_step(height * ratio)) / height;
    if (std::abs(by_width - ratio) < std::abs(by_height - ratio)) {
      wide = width, tall = truncated(width / ratio + 0.5);
    } else {
      tall = height, wide = truncated(height * ratio + 0.5);
    }
  }
  return floored(rows, columns, tall, wide, std::max(to_step(tall), step),
                 std::max(to_step(wide), step));
}

}  // namespace

Steps steps_for(const Rule& rule, int64_t rows, int64_t columns) {
  const int64_t height = rule.height ? rule.height : rows,
                width = rule.width ? rule.width : columns;
  const Box full{0, 0, rows, columns}, corner{0, 0, height, width};
  if ((!rule.height && !rule.width) || rule.fit == Fit::top_left)
    return {corner, height, width, corner};
  if (rule.fit == Fit::adm) return adm_steps(height, rows, columns);
  if (rule.fit == Fit::buckets)
    return rule.buckets.upscale ? nearest_bucket(height * width, rule.buckets, rows, columns)
                                : own_bucket(height * width, rule.buckets.step, rows, columns);
  const double y = rows, x = columns;
  if (rule.fit == Fit::crop) {
    const double scale = std::min(y / height, x / width);
    const auto side = [scale](int64_t fitted) {
      return std::max<int64_t>(1, rounded(fitted * scale));
    };
    return {centred(side(height), side(width), rows, columns), height, width, corner};
  }
  int64_t tall = truncated(height / rule.crop_fraction),
          wide = truncated(width / rule.crop_fraction);
  if (rule.fit == Fit::tf1) {
    const float scale = std::max(float(tall) / float(rows), float(wide) / float(columns));
    tall = std::max(tall, truncated(std::ceil(float(rows) * scale)));
    wide = std::max(wide, truncated(std::ceil(float(columns) * scale)));
    return floored(rows, columns, tall, wide, height, width);
  }
  const bool keeps_ratio = rule.fit != Fit::squash;
  if (keeps_ratio && tall == wide) {  // torchvision truncates the long side
    tall = truncated(tall * y / std::min(y, x)), wide = truncated(wide * x / std::min(y, x));
  } else if (keeps_ratio) {  // and timm, for other targets, rounds it
    const double ratio = std::min(y / tall, x / wide);
    tall = rounded(y / ratio), wide = rounded(x / ratio);
  }
  if (rule.fit == Fit::resize_crop_floor) return floored(rows, columns, tall, wide, height, width);
  return {full, tall, wide, centred(height, width, tall, wide)};
}

Problem problem_of(const Steps& steps, int64_t rows, int64_t columns) {
  if (!steps.before.is_inside(rows, columns) || !steps.after.is_inside(steps.height, steps.width))
    return Problem::too_small;
  const double pixels = double(steps.height) * steps.width;
  return pixels > std::max<double>(kMaxPixels, double(rows) * columns) ? Problem::too_narrow
                                                                       : Problem::none;
}

bool starts_along_y(PassOrder order, const Steps& steps) {
  const int64_t rows = steps.before.height, columns = steps.before.width;
  if (order == PassOrder::pillow_12_0 || steps.height >= rows) return false;
  return order == PassOrder::pillow_12_2 ? rows > 100 * columns
                                         : rows - steps.height > 2 * (columns - steps.width);
}

Box random_crop(const Draws& draws, double least, double most, int64_t rows, int64_t columns) {
  constexpr double kWidest = 4.0 / 3;
  constexpr int kTries = 10, kDrawsPerTry = 4;
  for (uint64_t at = kFirstCrop; at < kFirstCrop + kTries * kDrawsPerTry; at += kDrawsPerTry) {
    const double area = draws.between(at, least, most) * rows * columns;
    const double ratio = std::pow(kWidest, draws.between(at + 1, -1, 1));
    const int64_t height = rounded(std::sqrt(area / ratio)),
                  width = rounded(std::sqrt(area * ratio));
    if (Box{0, 0, height, width}.is_inside(rows, columns))
      return {draws.below(at + 2, rows - height + 1), draws.below(at + 3, columns - width + 1),
              height, width};
  }
  const int64_t height = std::min(rows, rounded(columns * kWidest));
  const int64_t width = std::min(columns, rounded(rows * kWidest));
  return {(rows - height) / 2, (columns - width) / 2, height, width};
}

}  // namespace pylatent::image
