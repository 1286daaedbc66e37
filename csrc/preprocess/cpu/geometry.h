// One image's box, shift and flip, as ranges of the output.
#pragma once

#include "preprocess/call.h"

namespace pylatent::cpu {
namespace {

// Rows, or positions in a row: [start, start + length).
struct Span {
  uint32_t start = 0, length = 0;

  // For a number or a vector of them. What lies before the start wraps round to a large value.
  template <class Positions>
  auto holds(Positions positions) const {
    return positions - start < length;
  }
  bool holds(int64_t position) const { return holds(static_cast<uint32_t>(position)); }

  Span complement() const { return {start + length, 0 - length}; }

  // Where holds() next changes after `position`, or `limit` if that comes first.
  int64_t next_edge(int64_t position, int64_t limit) const {
    const int64_t edge = position < start ? start : start + length;
    return position < edge && edge < limit ? edge : limit;
  }
};

// [low, high) clipped to [0, size), where each step takes `scale` positions.
inline Span between(int64_t low, int64_t high, int64_t size, int64_t scale = 1) {
  low = clamp(low, 0, size);
  return {static_cast<uint32_t>(low * scale),
          static_cast<uint32_t>((clamp(high, low, size) - low) * scale)};
}

struct Geometry {
  int64_t dy = 0, dx = 0;
  bool mirror;
  Span box_rows, box_columns;
  Span visible_columns;  // those that the crop takes from the image

  Geometry(const Call& call, int64_t image, int64_t scale)
      : mirror(call.flips && call.flips[image]) {
    if (call.shifts) {
      dy = clamp(call.shifts[2 * image], -call.height, call.height);
      dx = clamp(call.shifts[2 * image + 1], -call.width, call.width);
    }
    const int64_t left = mirror ? dx : -dx;
    visible_columns = between(left, left + call.width, call.width, scale);
    if (call.boxes) {
      const int64_t* edges = call.boxes + 4 * image;
      box_rows = between(edges[0], edges[2], call.height);
      box_columns = between(edges[1], edges[3], call.width, scale);
    }
  }
};

}  // namespace
}  // namespace pylatent::cpu
