// Winograd's method for a filter of 2 or 3 taps: M + 1 products give M + 2 - Taps outputs.
//
// The points are M / 2 pairs of opposite numbers, then zero if M is odd, then infinity. A pair's
// two transforms differ only in one sign, so they share nearly all their arithmetic.
#pragma once

#include "common/vectors.h"

namespace pylatent {
namespace {

// The positive number of a pair. A pair of 1 needs only additions; the others amplify rounding
// errors least. Three taps are used only with M = 5.
constexpr float pair_of(int m, int taps, int pair) {
  constexpr float two_taps[][3] = {{}, {}, {1}, {1}, {1, .5}, {1, 1.75}, {}, {1, .5, 2}};
  constexpr float three_taps[] = {.625, 1.5};
  return taps == 2 ? two_taps[m][pair] : three_taps[pair];
}

constexpr float power(float base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}

// The weight of one tap in the filter's value at a point.
constexpr double tap_weight(int m, int taps, int point, int tap) {
  if (point == m) return tap == taps - 1;
  const auto at = [=](int i) {
    return i / 2 == m / 2 ? 0. : pair_of(m, taps, i / 2) * (i % 2 ? -1. : 1.);
  };
  double weight = power(at(point), tap);
  for (int other = 0; other < m; ++other)
    if (other != point) weight /= at(point) - at(other);
  return weight;
}

template <class V, int M, int Taps = 2>
struct Winograd {
  using Floats = typename V::Floats;
  static constexpr int pairs = M / 2, odd = M % 2, outputs = M + 2 - Taps;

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
      constexpr float a = pair_of(M, Taps, Pair);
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
      constexpr float a = pair_of(M, Taps, pair);
      write(2 * pair, add_multiple(high, a, low));
      write(2 * pair + 1, add_multiple(high, -a, low));
    });
    if constexpr (odd) write(M - 1, weighted<pairs>(inputs));
    write(M, weighted<pairs>(inputs + odd));
  }

  // From read(0..M), the products at the points, to write(0.., value), the outputs.
  template <class Read, class Write>
  PYLATENT_INLINE static void from_points(Read read, Write write) {
    Floats sums[pairs][2];  // of a pair's products: for even outputs, and for odd ones
    unroll<pairs>([&](auto pair) PYLATENT_INLINE {
      const Floats positive = read(2 * pair), negative = read(2 * pair + 1);
      sums[pair][0] = positive + negative;
      sums[pair][1] = positive - negative;
    });
    unroll<outputs>([&](auto i) PYLATENT_INLINE {
      constexpr float first = power(pair_of(M, Taps, 0), i);
      Floats sum = sums[0][i % 2];
      if constexpr (first != 1) sum *= first;
      if constexpr (i == 0 && odd) sum += read(M - 1);
      if constexpr (i == outputs - 1) sum += read(M);
      unroll<pairs - 1>([&](auto other) PYLATENT_INLINE {
        constexpr float factor = power(pair_of(M, Taps, other + 1), i);
        sum = add_multiple(sum, factor, sums[other + 1][i % 2]);
      });
      write(i, sum);
    });
  }
};

}  // namespace
}  // namespace pylatent
