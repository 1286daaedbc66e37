// Winograd's F(M, 2): M outputs of a two-tap filter from M + 1 products, in place of 2 * M.
//
// The points are M / 2 pairs of opposite numbers, then zero if M is odd, then infinity. A pair's
// two transforms differ only in one sign, so they share nearly all their arithmetic.
#pragma once

#include <type_traits>
#include <utility>

#define PYLATENT_INLINE __attribute__((always_inline))

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace pylatent::encoder {
namespace {

// By M. Of the numbers with few bits, these amplify rounding errors least.
constexpr float kPairs[][4] = {
    {}, {}, {1}, {1}, {.5, 1.25}, {.625, 1.5}, {.25, 1, 1.75}, {.5, 1, 2}, {.25, .625, 1, 2.25}};

template <class Step, int... I>
PYLATENT_INLINE inline void unroll(Step step, std::integer_sequence<int, I...>) {
  (step(std::integral_constant<int, I>{}), ...);
}

// Calls step(0) to step(N - 1), with compile-time numbers.
template <int N, class Step>
PYLATENT_INLINE inline void unroll(Step step) {
  unroll(step, std::make_integer_sequence<int, N>{});
}

constexpr float power(float base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}

// The coefficient of y^degree in the product of (y - a^2) over the first `pairs` pairs but one.
constexpr float coefficient(int m, int pairs, int skipped, int degree) {
  if (pairs == 0) return degree == 0;
  const float rest = coefficient(m, pairs - 1, skipped, degree);
  if (pairs - 1 == skipped) return rest;
  return coefficient(m, pairs - 1, skipped, degree - 1) - power(kPairs[m][pairs - 1], 2) * rest;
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

  // Every second input, weighted by the polynomial whose roots are all pairs but one.
  template <int Skipped>
  PYLATENT_INLINE static Floats weighted(const Floats* inputs) {
    constexpr int degree = pairs - (Skipped < pairs);
    Floats sum = inputs[2 * degree];
    unroll<degree>([&](auto i) PYLATENT_INLINE {
      constexpr float factor = coefficient(M, pairs, Skipped, i);
      sum = add_multiple(sum, factor, inputs[2 * i]);
    });
    return sum;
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
      Floats sum = i == M - 1 ? read(M) : i == 0 && odd ? read(M - 1) : -Floats{};
      unroll<pairs>([&](auto pair) PYLATENT_INLINE {
        constexpr float factor = power(kPairs[M][pair], i);
        constexpr bool first = pair == 0 && i != M - 1 && !(i == 0 && odd);
        sum = first ? factor * sums[0][i % 2] : add_multiple(sum, factor, sums[pair][i % 2]);
      });
      write(i, sum);
    });
  }
};

}  // namespace
}  // namespace pylatent::encoder
