#include "image/rule.h"

#include <algorithm>
#include <cmath>

namespace pylatent::image {
namespace {

// Python's int() and round(). A side too long to convert stays too long to be accepted.
int64_t truncated(double side) { return side < 0x1p40 ? static_cast<int64_t>(side) : 1LL << 40; }
int64_t rounded(double side) { return truncated(std::nearbyint(side)); }

// As torchvision's CenterCrop does, this rounds a half to the even side.
Box centred(int64_t height, int64_t width, int64_t rows, int64_t columns) {
  return {rounded((rows - height) / 2.0), rounded((columns - width) / 2.0), height, width};
}

}  // namespace

Steps steps_for(const Rule& rule, int64_t rows, int64_t columns) {
  const int64_t height = rule.height ? rule.height : rows,
                width = rule.width ? rule.width : columns;
  const Box full{0, 0, rows, columns}, corner{0, 0, height, width};
  if ((!rule.height && !rule.width) || rule.fit == Fit::top_left)
    return {corner, height, width, corner};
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
    return {full, tall, wide, {(tall - height) >> 1, (wide - width) >> 1, height, width}};
  }
  if (rule.fit == Fit::resize_crop && tall == wide) {  // torchvision truncates the long side
    tall = truncated(tall * y / std::min(y, x)), wide = truncated(wide * x / std::min(y, x));
  } else if (rule.fit == Fit::resize_crop) {  // and timm, for other targets, rounds it
    const double ratio = std::min(y / tall, x / wide);
    tall = rounded(y / ratio), wide = rounded(x / ratio);
  }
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
