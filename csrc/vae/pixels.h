// The first layer's first step: from bytes straight to Winograd's points.
#pragma once

#include "common/winograd.h"
#include "vae/plan.h"

namespace pylatent::vae {
namespace {

// A tile has too few channels to fill a vector, so columns are transformed along whole rows.
template <class V, int M>
__attribute__((noinline)) void strip_to_points(const Plan plan, const Pixels frame, int strip,
                                               float* values) {
  using Floats = typename V::Floats;
  const int length = frame.size * frame.channels, cell = plan.depth;
  alignas(64) float rows[M + 1][kLine + kLongestRow + kLine];  // between borders of zeros
  for (int line = 0; line < 2; ++line) {                       // a cell's upper row, and its lower
    const int top = 2 * M * strip + line - frame.padding;
    const bool above = top < 0, below = top + 2 * M >= frame.size;
    for (int at = 0; at < length; at += kLanes<V>) {
      const Floats offset = load<V>(frame.offsets + at), gain = load<V>(frame.gains + at);
      Winograd<V, M>::to_points(
          [&](int y) PYLATENT_INLINE {
            if ((y == 0 && above) || (y == M && below)) return Floats{};
            return (V::widen(frame.bytes + (top + 2 * y) * frame.row + at) - offset) * gain;
          },
          [&](int y, Floats value) PYLATENT_INLINE { store(rows[y] + kLine + at, value); });
    }
    // The next strip's bytes, or after a frame's last strip those that follow it.
    for (int y = M + 1; y <= 2 * M; ++y)
      for (int at = 0; at < length; at += 64)
        __builtin_prefetch(frame.bytes + (top + 2 * y) * frame.row + at);
    for (float* row : rows) {
      store(row + kLine - kLanes<V>, Floats{});
      store(row + kLine + length, Floats{});
    }
    for (int y = 0; y <= M; ++y) {  // a cell's row is at most 6 values
      const float* from = rows[y] + kLine - frame.padding * frame.channels;
      float* to = values + line * plan.values.line + y * (M + 1) * plan.values.point;
      for (int tile = 0; tile < plan.tiles; ++tile, from += M * cell) {
        for (int lane = 0; lane < (kLanes<V> >= 6 ? 1 : cell); lane += kLanes<V>, to += kLanes<V>) {
          Winograd<V, M>::to_points(
              [&](int x) PYLATENT_INLINE { return load<V>(from + x * cell + lane); },
              [&](int x, Floats value)
                  PYLATENT_INLINE { store(to + x * plan.values.point, value); });
        }
      }
    }
  }
}

template <class V>
void pixels_to_points(const Plan& plan, const Pixels& frame, int strip, float* values) {
  with_constant<4, 5>(plan.tile,
                      [&](auto m) { strip_to_points<V, m>(plan, frame, strip, values); });
}

}  // namespace
}  // namespace pylatent::vae
