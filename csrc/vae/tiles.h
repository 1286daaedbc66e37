// A layer's first and last step: tiles of input to Winograd's points, and products back to tiles.
//
// A tile is transformed down its columns and then along its rows. A store costs as much as two
// multiply-adds, so small tiles go a few rows at a time, which then stay in registers.
#pragma once

#include "common/winograd.h"
#include "vae/plan.h"

namespace pylatent::vae {
namespace {

template <int M>
constexpr bool kInRegisters = M <= 5;

// One vector of channels of one tile. In registers, each pair of points is a pass of its own.
template <class V, int M>
PYLATENT_INLINE inline void tile_to_points(const float* input, int64_t down, int64_t right,
                                           float* values, int64_t next) {
  using Floats = typename V::Floats;
  constexpr int each = kInRegisters<M> ? 2 : M + 1;
  unroll<M / each + 1>([&](auto pass) PYLATENT_INLINE {
    Floats rows[each][M + 1];
    const float* column = input;
    advance(column, 0);
    repeat<M + 1, kInRegisters<M>>([&](int x) PYLATENT_INLINE {
      Winograd<V, M>::to_points([&](int y) PYLATENT_INLINE { return load<V>(column + y * down); },
                                [&](int y, Floats value) PYLATENT_INLINE {
                                  if (y / each == pass) rows[y % each][x] = value;
                                });
      advance(column, right);
    });
    repeat<(pass * each == M ? 1 : each), kInRegisters<M>>([&](int y) PYLATENT_INLINE {
      Winograd<V, M>::to_points([&](int x) PYLATENT_INLINE { return rows[y][x]; },
                                [&](int x, Floats value)
                                    PYLATENT_INLINE { store(values + x * next, value); });
      advance(values, (M + 1) * next);
    });
  });
}

// In registers, even and odd rows are one pass each: they share no arithmetic.
template <class V, int M>
PYLATENT_INLINE inline void tile_from_points(const float* products, int64_t next, const float* bias,
                                             float* output, int64_t down, int64_t right) {
  using Floats = typename V::Floats;
  constexpr int passes = kInRegisters<M> ? 2 : 1;
  unroll<passes>([&](auto pass) PYLATENT_INLINE {
    constexpr int count = (M - 1 - pass) / passes + 1;
    Floats rows[count][M + 1];
    const float* column = products;
    advance(column, 0);
    repeat<M + 1, kInRegisters<M>>([&](int x) PYLATENT_INLINE {
      Winograd<V, M>::from_points(
          [&](int y) PYLATENT_INLINE { return load<V>(column + y * (M + 1) * next); },
          [&](int y, Floats value) PYLATENT_INLINE {
            if (y % passes == pass) rows[y / passes][x] = value;
          });
      advance(column, next);
    });
    float* row = output + pass * down;
    repeat<count, kInRegisters<M>>([&](int y) PYLATENT_INLINE {
      // The first point is 1, so what is added to its product is added to every output.
      Winograd<V, M>::from_points(
          [&](int x) PYLATENT_INLINE { return x ? rows[y][x] : rows[y][x] + load<V>(bias); },
          [&](int x, Floats value) PYLATENT_INLINE { store(row + x * right, V::relu(value)); });
      advance(row, passes * down);
    });
  });
}

// Where each tile begins in maps, if tiles are `step` pixels apart. Returns how many there are.
int find_tiles(const Maps& maps, int side, int step, Range tiles, int64_t* starts) {
  int frame = tiles.first / side / side, y = tiles.first / side % side, x = tiles.first % side;
  for (int tile = tiles.first; tile < tiles.last; ++tile) {
    *starts++ = frame * maps.frame + step * (y * maps.row + x * maps.pixel);
    if (++x == side) x = 0, ++y;
    if (y == side) y = 0, ++frame;
  }
  return tiles.last - tiles.first;
}

// A 4x4 convolution of stride 2 is a 2x2 convolution over cells of 2x2 pixels. Half of a cell's
// lines lie in its upper row, and half in its lower.
template <class V, int M>
__attribute__((noinline)) void block_to_points(const Plan plan, const float* input, Range tiles,
                                               float* values) {
  int64_t starts[kLargestBlock];
  const int count = find_tiles(plan.input, plan.tiles, 2 * M, tiles, starts);
  const int upper = plan.values.lines / 2;
  for (int line = 0; line < 2 * upper; ++line) {
    for (int tile = 0; tile < count; ++tile) {
      const float* from =
          input + starts[tile] +
          (M == 1 || line < upper ? line * kLine : plan.input.row + (line - upper) * kLine);
      float* to = values + line * plan.values.line + tile * kLine;
#pragma GCC unroll 1
      for (int lane = 0; lane < kLine; lane += kLanes<V>) {
        if constexpr (M == 1) {
          store(to + lane, load<V>(from + lane));
        } else {
          tile_to_points<V, M>(from + lane, 2 * plan.input.row, 2 * plan.input.pixel, to + lane,
                               plan.values.point);
        }
      }
    }
  }
}

template <class V, int M>
__attribute__((noinline)) void block_from_points(const Plan plan, const float* products,
                                                 Range tiles, Range lines, float* output) {
  int64_t starts[kLargestBlock];
  const int count = find_tiles(plan.output, plan.tiles, M, tiles, starts);
  for (int line = lines.first; line < lines.last; ++line) {
    for (int tile = 0; tile < count; ++tile) {
      const float* from = products + line * plan.products.line + tile * kLine;
      const float* bias = plan.bias + line * kLine;
      float* to = output + starts[tile] + line * kLine;
#pragma GCC unroll 1
      for (int lane = 0; lane < kLine; lane += kLanes<V>) {
        if constexpr (M == 1) {
          const auto sum = load<V>(from + lane) + load<V>(bias + lane);
          store(to + lane, plan.relu ? V::relu(sum) : sum);
        } else {
          tile_from_points<V, M>(from + lane, plan.products.point, bias + lane, to + lane,
                                 plan.output.row, plan.output.pixel);
        }
      }
    }
  }
}

template <class V>
void to_points(const Plan& plan, const float* input, Range tiles, float* values) {
  with_constant<1, 2, 3, 4, 5, 7>(
      plan.tile, [&](auto m) { block_to_points<V, m>(plan, input, tiles, values); });
}

template <class V>
void from_points(const Plan& plan, const float* products, Range tiles, Range lines, float* output) {
  with_constant<1, 2, 3, 4, 5, 7>(
      plan.tile, [&](auto m) { block_from_points<V, m>(plan, products, tiles, lines, output); });
}

}  // namespace
}  // namespace pylatent::vae
