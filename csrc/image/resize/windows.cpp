#include "image/resize/windows.h"

#include <algorithm>
#include <cmath>

namespace pylatent::image {
namespace {

double support_of(Filter filter) {
  return filter == Filter::box       ? 0.5
         : filter == Filter::bicubic ? 2
         : filter == Filter::lanczos ? 3
                                     : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

double weight_at(Filter filter, double offset) {
  const double x = std::abs(offset);
  if (filter == Filter::box) return offset > -0.5 && offset <= 0.5;
  if (x >= support_of(filter)) return 0;
  if (filter == Filter::bilinear) return 1 - x;
  if (filter == Filter::lanczos) return sinc(x) * sinc(x / 3);
  if (filter == Filter::hamming) return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * std::cos(x * M_PI));
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

}  // namespace

void Windows::prepare(const Axis& axis) {
  if (axis.members() == axis_.members()) return;
  axis_ = {};  // in case memory runs out
  inputs_.clear(), values_.clear(), offsets_.assign(1, 0);
  if (axis.filter == Filter::nearest || axis.length == axis.resized)
    add_nearest(axis);
  else
    add_filtered(axis);
  lay_out(axis);
  axis_ = axis;
}

// Pillow adds the step up from the first output on, and its rounding errors decide the ties.
void Windows::add_nearest(const Axis& axis) {
  const double step = double(float(axis.length)) / axis.resized;
  double position = step / 2;
  for (int64_t output = 0; output < axis.first_kept + axis.kept; ++output, position += step) {
    if (output < axis.first_kept) continue;
    inputs_.push_back(std::min<int64_t>(position, axis.length - 1));
    values_.push_back(1 << kWeightBits);
    offsets_.push_back(values_.size());
  }
}

void Windows::add_filtered(const Axis& axis) {
  const double step = double(float(axis.length)) / axis.resized, stretch = std::max(step, 1.0);
  const double reach = support_of(axis.filter) * stretch, shrink = 1 / stretch;
  for (int64_t output = axis.first_kept; output < axis.first_kept + axis.kept; ++output) {
    const double centre = (output + 0.5) * step;
    const int64_t first = std::max<int64_t>(centre - reach + 0.5, 0);
    const int64_t stop = std::min<int64_t>(centre + reach + 0.5, axis.length);
    double sum = 0;
    exact_.clear();
    for (int64_t input = first; input < stop; ++input)
      sum += exact_.emplace_back(weight_at(axis.filter, (input - centre + 0.5) * shrink));
    for (double weight : exact_) {
      if (sum != 0) weight /= sum;
      values_.push_back(weight * (1 << kWeightBits) + std::copysign(0.5, weight));
    }
    inputs_.push_back(first);
    offsets_.push_back(values_.size());
  }
}

// Gives all windows one length. Integer sums do not depend on their order, so a mirrored image
// needs only mirrored windows.
void Windows::lay_out(const Axis& axis) {
  const auto count = [this](int64_t output) { return offsets_[output + 1] - offsets_[output]; };
  const int64_t low = inputs_.front(), high = inputs_.back() + count(axis.kept - 1);
  start_ = axis.mirrored_in ? axis.mirrored_in - axis.start - high : axis.start + low;
  span_ = high - low;
  int64_t longest = 1;
  for (int64_t output = 0; output < axis.kept; ++output)
    longest = std::max<int64_t>(longest, count(output));
  taps_ = longest + longest % 2;

  const int64_t padded = axis.kept + kOutputsAtOnce - 1;
  firsts_.assign(padded, 0), weights_.assign(padded * taps_, 0), halves_.resize(2 * padded * taps_);
  for (int64_t output = 0; output < axis.kept; ++output) {
    const int32_t* values = &values_[offsets_[output]];
    const int64_t stored = axis.mirrored_in ? axis.kept - 1 - output : output;
    const int64_t first =
        axis.mirrored_in ? high - inputs_[output] - count(output) : inputs_[output] - low;
    firsts_[stored] = std::min(first, span_ - longest);
    int32_t* to = &weights_[stored * taps_ + first - firsts_[stored]];
    if (axis.mirrored_in)
      std::reverse_copy(values, values + count(output), to);
    else
      std::copy_n(values, count(output), to);
  }
  for (size_t at = 0; at < weights_.size(); at += 2)
    for (size_t tap = 0; tap < 2; ++tap) {
      halves_[2 * at + tap] = weights_[at + tap] >> kLowBits;
      halves_[2 * at + 2 + tap] = weights_[at + tap] & ((1 << kLowBits) - 1);
    }
}

}  // namespace pylatent::image
