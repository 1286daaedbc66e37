// Winograd's F(M, 2): M outputs of a two-tap filter from M + 1 products, in place of 2 * M.
//
// The points are M / 2 pairs of opposite numbers, then zero if M is odd, then infinity. A pair's
// two transforms differ only in one sign, so they share nearly all their arithmetic.
#pragma once

#include "common/vectors.h"

namespace pylatent::vae {
namespace {

// By M. The first pair needs only additions; the others amplify rounding errors least.
constexpr float kPairs[][3] = {{}, {}, {1}, {1}, {1, .5}, {1, 1.75}, {}, {1, .5, 2}};

constexpr float power(float base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}

// The weight of one tap in the filter's value at a point.
constexpr double tap_weight(int m, int point, int tap) {
  if (point == m) return tap;
  const auto at = [m](int i) {
    return i / 2 == m / 2 ? 0. : kPairs[m][i / 2] * (i % 2 ? -1. : 1.);
  };
  double weight = tap ? at(point) : 1;
  for (int other = 0; other < m; ++other)
    if (other != point) weight /= at(point) - at(other);
  return weight;
}

template <class V, int M>
struct Winograd {
  using Floats = typename V::Floats;
  static constexpr int pairs = M / 2, odd = M % 2;

  // The factor is known when this is compiled, so the choice costs nothing.
  PYLATENT_INLINE static Floats add_multiple(Floats sum, float factor, Floats x) {
    return factor == 1 ? sum + x : factor == -1 ? sum - x : V::fma(V::broadcast(factor), x, sum);
  }

  // The inputs, weighted by the product of (x^2 - a^2) over all pairs but one.
  template <int Skipped, int Pair = pairs - 1>
  PYLATENT_INLINE static Floats weighted(const Floats* inputs) {
    if constexpr (Pair < 0) {
      return *inputs;
    } else if constexpr (Pair == Skipped) {
      return weighted<Skipped, Pair - 1>(inputs);
    } else {
      constexpr float a = kPairs[M][Pair];
      return add_multiple(weighted<Skipped, Pair - 1>(inputs + 2), -a * a,
                          weighted<Skipped, Pair - 1>(inputs));
    }
  }

  // From read(0..M), the inputs, to write(0..M, value), the points.
  template <class Read, class Write>
  PYLATENT_INLINE static void to_points(Read read, Write write) {
    Floats inputs[M + 1];
    unroll<M + 1>([&](auto i) PYLATENT_INLINE { inputs[i] = read(i); });
    unroll<pairs>([&](auto pair) PYLATENT_INLINE {
      const Floats low = weighted<pair>(inputs + odd), high = weighted<pair>(inputs + odd + 1);
      write(2 * pair, add_multiple(high, kPairs[M][pair], low));
      write(2 * pair + 1, add_multiple(high, -kPairs[M][pair], low));
    });
    if constexpr (odd) write(M - 1, weighted<pairs>(inputs));
    write(M, weighted<pairs>(inputs + odd));
  }

  // From read(0..M), the products at the points, to write(0..M - 1, value), the outputs.
  template <class Read, class Write>
  PYLATENT_INLINE static void from_points(Read read, Write write) {
    Floats sums[pairs][2];  // of a pair's products: for even outputs, and for odd ones
    unroll<pairs>([&](auto pair) PYLATENT_INLINE {
      const Floats positive = read(2 * pair), negative = read(2 * pair + 1);
      sums[pair][0] = positive + negative;
      sums[pair][1] = positive - negative;
    });
    unroll<M>([&](auto i) PYLATENT_INLINE {
      Floats sum = sums[0][i % 2];
      if constexpr (i == 0 && odd) sum += read(M - 1);
      if constexpr (i == M - 1) sum += read(M);
      unroll<pairs - 1>([&](auto other) PYLATENT_INLINE {
        constexpr float factor = power(kPairs[M][other + 1], i);
        sum = add_multiple(sum, factor, sums[other + 1][i % 2]);
      });
      write(i, sum);
    });
  }
};

}  // namespace
}  // namespace pylatent::vae
