// A layer's middle step: at each point, the tiles' values times that point's matrix of weights.
//
// Every sum is taken in one order, whatever block it falls in, so a frame's result depends on
// neither its batch nor the threads.
#pragma once

#include "common/vectors.h"
#include "vae/plan.h"

namespace pylatent::vae {
namespace {

// Fetches the next panel of weights while this one is in use, a share with each block of tiles.
// Left to the CPU, a panel's first block would wait for all of it.
struct Fetcher {
  const float* next;
  int64_t step;

  PYLATENT_INLINE void fetch() { __builtin_prefetch(next += step); }
};

// `Rows` tiles times `Panels` panels, summed in registers in `Runs` parts.
template <class V, int Depth, int Runs, int Rows, int Panels>
PYLATENT_INLINE inline void multiply_block(const Plan& plan, const float* values,
                                           const float* weights, float* products,
                                           Fetcher& fetcher) {
  constexpr int slot = slot_size(Depth, kLanes<V>), width = Panels * V::vectors;
  const int lines = Depth < kLine ? 2 : plan.values.lines;
  const int64_t next_panel = lines * Depth * kColumns<V>, next_line = plan.products.line;
#pragma GCC unroll 1
  for (int run = 0; run < Runs; ++run) {
    typename V::Floats sums[Rows * width];
    unroll<Rows * width>([&](auto i) PYLATENT_INLINE { sums[i] = typename V::Floats{}; });
    for (int line = 0; line < lines / Runs; ++line, values += plan.values.line) {
      const auto add = [&](int k) PYLATENT_INLINE {
        add_products<V, Rows, width>(
            sums, [&](int row) PYLATENT_INLINE { return values[row * slot + k]; },
            [&](int i) PYLATENT_INLINE {
              return weights + i / V::vectors * next_panel + i % V::vectors * kLanes<V>;
            });
        weights += kColumns<V>;
      };
      if constexpr (Depth < kLine) {
        unroll<Depth>(add);
      } else {
#pragma GCC unroll 4  // measurably faster than unrolling it all
        for (int k = 0; k < Depth; ++k) {
          if (Panels == 1 && k * kColumns<V> % (2 * kLine) == 0) fetcher.fetch();
          add(k);
        }
      }
    }
    const auto place = [&](int i) PYLATENT_INLINE {
      const int row = i / width, channel = i % width * kLanes<V>;
      return products + channel / kLine * next_line + row * kLine + channel % kLine;
    };
    if (run > 0)
      unroll<Rows * width>([&](auto i) PYLATENT_INLINE { sums[i] += load<V>(place(i)); });
    unroll<Rows * width>([&](auto i) PYLATENT_INLINE { store(place(i), sums[i]); });
  }
}

template <class V, int Depth, int Runs, int Rows = V::rows>
PYLATENT_INLINE inline void multiply_rows(const Plan& plan, const float* values,
                                          const float* weights, float* products, int tiles,
                                          Fetcher& fetcher) {
  // Leave no fewer than four: their sums would wait on each other.
  for (; tiles == Rows || tiles >= Rows + (Rows > 4 ? 4 : 0); tiles -= Rows) {
    multiply_block<V, Depth, Runs, Rows, 1>(plan, values, weights, products, fetcher);
    values += Rows * slot_size(Depth, kLanes<V>);
    products += Rows * kLine;
  }
  if constexpr (Rows > 1)
    if (tiles > 0)
      multiply_rows<V, Depth, Runs, Rows - 1>(plan, values, weights, products, tiles, fetcher);
}

template <class V, int Depth, int Runs = 1>
__attribute__((noinline)) void multiply_panels(const Plan& plan, const float* values, int tiles,
                                               Range lines, float* products) {
  constexpr int wide = kColumns<V> / kLine;  // a panel, in lines
  const int64_t line_of_weights = plan.values.lines * Depth * kLine;
  // A lone block reads at the cache's full rate anyway, and fetching would only get in its way.
  const int blocks = (tiles + V::rows - 1) / V::rows, step = blocks > 1 ? 2 * kLine / blocks : 0;
  for (int point = 0; point < plan.points; ++point) {
    for (int line = lines.first; line < lines.last; line += wide) {
      const float* weights = plan.weights + (point * plan.products.lines + line) * line_of_weights;
      float* to = products + line * plan.products.line;
      const int ahead = line + wide < lines.last ? wide : plan.products.lines + lines.first - line;
      Fetcher fetcher{weights + ahead * line_of_weights, step};
      if (Depth == kLine && tiles <= 2 && line + wide < lines.last) {
        // Two panels at once, or the few sums would wait on each other.
        if (tiles == 1) multiply_block<V, kLine, Runs, 1, 2>(plan, values, weights, to, fetcher);
        if (tiles == 2) multiply_block<V, kLine, Runs, 2, 2>(plan, values, weights, to, fetcher);
        line += wide;
      } else {
        multiply_rows<V, Depth, Runs>(plan, values, weights, to, tiles, fetcher);
      }
    }
    values += plan.values.point;
    products += plan.products.point;
  }
}

// A lone tile of 2 x 2 would spend its time waiting for the weights at its nine points. Making them
// from the four taps is quicker, and gives the same bits.
template <class V>
__attribute__((noinline)) void multiply_by_taps(const Plan plan, const float* values, Range lines,
                                                float* products) {
  using Floats = typename V::Floats;
  const auto at_point = [](int point, Floats first, Floats second) PYLATENT_INLINE {
    return point == 0 ? first + second : point == 1 ? second - first : second + second;
  };
  for (int channel = lines.first * kLine; channel < lines.last * kLine; channel += kLanes<V>) {
    const float* taps = plan.taps + int64_t{channel} * plan.values.lines * kLine * 4;
    Floats sums[9] = {};
    for (int line = 0; line < plan.values.lines; ++line) {
#pragma GCC unroll 1
      for (int k = 0; k < kLine; ++k, taps += 4 * kLanes<V>) {
        const auto tap = [&](int i) PYLATENT_INLINE { return load<V>(taps + i * kLanes<V>); };
        const float* value = values + line * plan.values.line + k;
        unroll<9>([&](auto i) PYLATENT_INLINE {
          const Floats weight =
              at_point(i % 3, at_point(i / 3, tap(0), tap(2)), at_point(i / 3, tap(1), tap(3)));
          sums[i] = V::fma(V::broadcast(value[i * plan.values.point]), weight, sums[i]);
        });
      }
    }
    float* to = products + channel / kLine * plan.products.line + channel % kLine;
    unroll<9>([&](auto i) PYLATENT_INLINE { store(to + i * plan.products.point, sums[i]); });
  }
}

template <class V>
void multiply(const Plan& plan, const float* values, int tiles, Range lines, float* products) {
  if (plan.tile == 2 && tiles == 1) return multiply_by_taps<V>(plan, values, lines, products);
  // Shorter sums round less, which matters where the transforms amplify errors most.
  if (plan.tile == 7 && plan.depth == kLine)
    return multiply_panels<V, kLine, 4>(plan, values, tiles, lines, products);
  with_constant<2, 6, kLine>(plan.depth, [&](auto depth) {
    multiply_panels<V, depth>(plan, values, tiles, lines, products);
  });
}

}  // namespace
}  // namespace pylatent::vae
