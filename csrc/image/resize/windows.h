// The weights that resize one axis, in the fixed-point arithmetic that Pillow uses.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "image/resize/kernel.h"
#include "image/rule.h"

namespace pylatent::image {

// What happens along one axis: `length` pixels from `start` on are resized to `resized`, of which
// `kept` from `first_kept` on are wanted.
struct Axis {
  int64_t start, length, resized, first_kept, kept;
  int64_t mirrored_in;  // the image's side, if it is stored in reverse along this axis; or 0
  Filter filter;

  auto members() const {
    return std::tie(start, length, resized, first_kept, kept, mirrored_in, filter);
  }
};

// The windows of the kept outputs, in the stored direction.
class Windows {
 public:
  // Does nothing if the axis is that of the last call, as it is in most sources.
  void prepare(const Axis& axis);

  int64_t start() const { return start_; }  // the first stored pixel that any output needs
  int64_t span() const { return span_; }
  bool only_crops() const { return axis_.length == axis_.resized; }
  Taps taps() const { return {firsts_.data(), weights_.data(), halves_.data(), axis_.kept, taps_}; }

 private:
  void add_nearest(const Axis& axis);
  void add_filtered(const Axis& axis);
  void lay_out(const Axis& axis);

  Axis axis_{};
  int64_t start_, span_, taps_;
  // Each output's first input, and its weights end to end with where they begin.
  std::vector<int32_t> inputs_, values_, offsets_;
  std::vector<double> exact_;
  std::vector<int32_t> firsts_, weights_;
  std::vector<int16_t> halves_;
};

}  // namespace pylatent::image
