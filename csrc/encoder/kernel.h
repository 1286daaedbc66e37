// The three steps of a layer (see plan.h), written once over a vector type V.
//
// V has `Floats`, `broadcast` and `fma`, and states the block of products that fills its registers:
// `rows` tiles by `vectors` vectors of output channels. Every sum is taken in one order, whatever
// block it falls in, so a frame's result does not depend on its batch.
#pragma once

#include <cstring>

#include "encoder/plan.h"
#include "encoder/winograd.h"

namespace pylatent::encoder {
namespace {

template <class V>
constexpr int kLanes = sizeof(typename V::Floats) / sizeof(float);

template <class V>
PYLATENT_INLINE inline typename V::Floats load(const float* from) {
  typename V::Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class Floats>
PYLATENT_INLINE inline void store(float* to, Floats values) {
  typedef float Unaligned __attribute__((vector_size(sizeof values), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = values;
}

// Calls call(value) with a compile-time number, for a value among those listed.
template <int... Values, class Call>
void with_constant(int value, Call call) {
  ((value == Values ? call(std::integral_constant<int, Values>{}) : void()), ...);
}

// Where a tile begins in maps, if tiles are `step` pixels apart.
int64_t tile_start(const Plan& plan, const Maps& maps, int tile, int step) {
  const int row = tile / plan.tiles;
  return row / plan.tiles * maps.frame +
         step * (row % plan.tiles * maps.row + tile % plan.tiles * maps.pixel);
}

// A 4x4 convolution of stride 2 is a 2x2 convolution over cells of 2x2 pixels. A cell's channels
// are two runs in memory, one in each of its rows.
template <class V, int M>
void tile_to_points(const Plan& plan, const float* input, float* values) {
  using Floats = typename V::Floats;
  const int run_lines = plan.input_lines / 2, depth = plan.depth, line_stride = plan.line_stride;
  const int64_t down = 2 * plan.input.row, right = 2 * plan.input.pixel;
  for (int run = 0; run < 2; ++run, input += down / 2) {
    for (int line = 0; line < run_lines; ++line, values += line_stride) {
      for (int lane = 0; lane < depth; lane += kLanes<V>) {
        Floats half[M + 1][M + 1];
        const float* column = input + line * kLine + lane;
#pragma GCC unroll 1
        for (int x = 0; x <= M; ++x, column += right)
          Winograd<V, M>::to_points([&](int y) { return load<V>(column + y * down); },
                                    [&](int y, Floats value) { half[y][x] = value; });
        float* row = values + lane;
#pragma GCC unroll 1
        for (int y = 0; y <= M; ++y, row += (M + 1) * kLine)
          Winograd<V, M>::to_points([&](int x) { return half[y][x]; },
                                    [&](int x, Floats value) { store(row + x * kLine, value); });
      }
    }
  }
}

// A NaN stays a NaN.
template <class Floats>
PYLATENT_INLINE inline Floats relu(Floats values) {
  return Floats{} > values ? Floats{} : values;
}

template <class V, int M>
void tile_from_points(const Plan& plan, const float* products, float* output) {
  using Floats = typename V::Floats;
  const int64_t down = plan.output.row, right = plan.output.pixel;
  for (int channel = 0; channel < plan.output_lines * kLine; channel += kLanes<V>) {
    Floats half[M][M + 1];
    const float* column = products + channel / kLine * plan.line_stride + channel % kLine;
#pragma GCC unroll 1
    for (int x = 0; x <= M; ++x, column += kLine)
      Winograd<V, M>::from_points([&](int y) { return load<V>(column + y * (M + 1) * kLine); },
                                  [&](int y, Floats value) { half[y][x] = value; });
    const Floats bias = load<V>(plan.bias + channel);
    float* row = output + channel;
#pragma GCC unroll 1
    for (int y = 0; y < M; ++y, row += down)
      Winograd<V, M>::from_points(
          [&](int x) { return half[y][x]; },
          [&](int x, Floats value) { store(row + x * right, relu(value + bias)); });
  }
}

template <class V>
void to_points(const Plan& plan, const float* input, float* values, int first, int last) {
  for (int tile = first; tile < last; ++tile, values += plan.input_lines * plan.line_stride) {
    const float* start = input + tile_start(plan, plan.input, tile, 2 * plan.tile);
    if (plan.tile == 1) std::memcpy(values, start, plan.input_lines * kLine * sizeof(float));
    with_constant<2, 3, 4, 5, 6, 7, 8>(plan.tile,
                                       [&](auto m) { tile_to_points<V, m>(plan, start, values); });
  }
}

template <class V>
void from_points(const Plan& plan, const float* products, float* output, int first, int last) {
  for (int tile = first; tile < last; ++tile, products += plan.output_lines * plan.line_stride) {
    float* start = output + tile_start(plan, plan.output, tile, plan.tile);
    for (int at = 0; plan.tile == 1 && at < plan.output_lines * kLine; at += kLanes<V>) {
      const auto sum = load<V>(products + at) + load<V>(plan.bias + at);
      store(start + at, plan.relu ? relu(sum) : sum);
    }
    with_constant<2, 3, 4, 5, 6, 7, 8>(
        plan.tile, [&](auto m) { tile_from_points<V, m>(plan, products, start); });
  }
}

// One point of `Rows` tiles times a panel of weights, summed in registers.
template <class V, int Rows, int Depth>
void multiply_block(const Plan& plan, const float* values, const float* weights, float* products) {
  constexpr int columns = V::vectors * kLanes<V>;
  const int64_t step = plan.line_stride, next_tile = plan.input_lines * step;
  typename V::Floats sums[Rows][V::vectors];
  unroll<Rows * V::vectors>(
      [&](auto i) PYLATENT_INLINE { sums[i / V::vectors][i % V::vectors] = typename V::Floats{}; });
  for (int line = plan.input_lines; line > 0; --line, values += step) {
    unroll<Rows>([&](auto row) PYLATENT_INLINE {
      __builtin_prefetch(values + row * next_tile + kLine, 0, 2);
    });
#pragma GCC unroll 16
    for (int k = 0; k < Depth; ++k, weights += columns) {
      typename V::Floats panel[V::vectors];
      unroll<V::vectors>([&](auto v)
                             PYLATENT_INLINE { panel[v] = load<V>(weights + v * kLanes<V>); });
      unroll<Rows>([&](auto row) PYLATENT_INLINE {
        const auto value = V::broadcast(values[row * next_tile + k]);
        unroll<V::vectors>(
            [&](auto v) PYLATENT_INLINE { sums[row][v] = V::fma(value, panel[v], sums[row][v]); });
      });
    }
  }
  unroll<Rows>([&](auto row) PYLATENT_INLINE {
    unroll<V::vectors>([&](auto v) PYLATENT_INLINE {
      constexpr int channel = v * kLanes<V>;
      store(products + channel / kLine * step + channel % kLine, sums[row][v]);
    });
    products += plan.output_lines * step;
  });
}

template <class V, int Depth, int Rows = V::rows>
void multiply_rows(const Plan& plan, const float* values, const float* weights, float* products,
                   int tiles) {
  // Two middling blocks are faster than a full one and a tiny one.
  for (; tiles >= Rows && !(tiles > Rows && tiles < Rows + 3 && Rows > 4); tiles -= Rows) {
    multiply_block<V, Rows, Depth>(plan, values, weights, products);
    values += Rows * plan.input_lines * plan.line_stride;
    products += Rows * plan.output_lines * plan.line_stride;
  }
  if constexpr (Rows > 1)
    if (tiles > 0) multiply_rows<V, Depth, Rows - 1>(plan, values, weights, products, tiles);
}

template <class V>
void multiply(const Plan& plan, const float* values, float* products, int tiles, int first,
              int last) {
  constexpr int columns = V::vectors * kLanes<V>;
  const int panels = plan.output_lines * kLine / columns;
  with_constant<2, 6, kLine>(plan.depth, [&](auto depth) {
    for (int at = first, point = first / panels, panel = first % panels; at < last; ++at) {
      multiply_rows<V, depth>(
          plan, values + point * kLine,
          plan.weights + int64_t{at} * plan.input_lines * depth * columns,
          products + point * kLine + panel * (columns / kLine) * plan.line_stride, tiles);
      if (++panel == panels) panel = 0, ++point;
    }
  });
}

template <class V>
double fma_loop(int64_t rounds) {
  constexpr int chains = V::rows * V::vectors;
  volatile float unknown = 0.5f;
  const auto factor = V::broadcast(unknown);
  typename V::Floats sums[chains];
  unroll<chains>([&](auto i) PYLATENT_INLINE { sums[i] = V::broadcast(unknown); });
  for (int64_t round = 0; round < rounds; ++round)
    unroll<chains>([&](auto i) PYLATENT_INLINE { sums[i] = V::fma(factor, factor, sums[i]); });
  unroll<chains>([&](auto i) PYLATENT_INLINE { unknown = sums[i][0]; });
  return double(rounds) * chains * kLanes<V>;
}

template <class V>
constexpr Kernel kernel_for{kLanes<V>,   V::vectors * kLanes<V>, to_points<V>,
                            multiply<V>, from_points<V>,         fma_loop<V>};

}  // namespace
}  // namespace pylatent::encoder
