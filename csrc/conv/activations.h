// The functions that need an exponential: SiLU, GELU and softmax.
//
// Each step of a polynomial waits for the last, so `Count` vectors take it together.
#pragma once

#include <array>

#include "common/vectors.h"
#include "conv/plan.h"

namespace pylatent::conv {
namespace {

constexpr double kLn2 = 0.693147180559945309;
constexpr int kTogether = 4;

// The factors start with that of the highest power.
template <class V, int Count, std::size_t Terms>
PYLATENT_INLINE inline void polynomial(const std::array<float, Terms>& factors,
                                       const typename V::Floats* x, typename V::Floats* y) {
  unroll<Terms>([&](auto term) PYLATENT_INLINE {
    const auto factor = V::broadcast(factors[term]);
    unroll<Count>([&](int i)
                      PYLATENT_INLINE { y[i] = term ? V::fma(y[i], x[i], factor) : factor; });
  });
}

// Replaces each x, which is within 126 of zero, with 2^x: 2 to a whole number, times the Taylor
// series of 2 to the rest.
template <class V, int Count>
PYLATENT_INLINE inline void powers_of_two(typename V::Floats* x) {
  using Floats = typename V::Floats;
  using Integers = decltype(*x < *x);
  constexpr float rounder = 0x1.8p23f + 127;  // leaves a float's exponent in the sum's lowest bits
  constexpr auto taylor = [] {
    std::array<float, 7> factors{};
    double term = 1;
    for (int n = 0; n < 7; term *= kLn2 / ++n) factors[6 - n] = term;
    return factors;
  }();
  Floats whole[Count], series[Count];
  unroll<Count>([&](int i) PYLATENT_INLINE { whole[i] = x[i] + rounder; });
  unroll<Count>([&](int i) PYLATENT_INLINE { x[i] -= whole[i] - rounder; });
  polynomial<V, Count>(taylor, x, series);
  unroll<Count>([&](int i) PYLATENT_INLINE {
    x[i] = series[i] * (Floats)(((Integers)whole[i] & 255) << 23);
  });
}

// x / (1 + e^-x)
template <class V, int Count>
PYLATENT_INLINE inline void silu(typename V::Floats* x) {
  typename V::Floats power[Count];
  unroll<Count>([&](int i) PYLATENT_INLINE {
    power[i] = V::max(V::min(x[i] * float(-1 / kLn2), V::broadcast(126)), V::broadcast(-126));
  });
  powers_of_two<V, Count>(power);
  unroll<Count>([&](int i) PYLATENT_INLINE { x[i] /= power[i] + 1.f; });
}

// relu(x) - |x| * tail(|x|), where tail is the normal distribution's. The polynomial is a minimax
// fit to log2 of the tail on [0, 6], and leaves the result within 8e-8.
template <class V, int Count>
PYLATENT_INLINE inline void gelu_vectors(const float* from, float* to) {
  constexpr std::array<float, 8> fit{6.4672663e-6,   -3.6183148e-5, -4.79468814e-4, 7.47755216e-3,
                                     -5.27529418e-2, -0.459136248,  -1.15111172,    -1};
  typename V::Floats size[Count], tail[Count];
  unroll<Count>([&](int i) PYLATENT_INLINE {
    const auto x = load<V>(from + i * kLanes<V>);
    size[i] = V::min(V::max(x, -x), V::broadcast(6));
  });
  polynomial<V, Count>(fit, size, tail);
  powers_of_two<V, Count>(tail);
  unroll<Count>([&](int i) PYLATENT_INLINE {
    store(to + i * kLanes<V>, V::fma(-size[i], tail[i], V::relu(load<V>(from + i * kLanes<V>))));
  });
}

// Calls step(vectors, at) on runs of a compile-time number of vectors, over whole lines.
template <class V, class Step>
PYLATENT_INLINE inline void by_runs(int64_t count, Step step) {
  int64_t at = 0;
  for (; at + kTogether * kLanes<V> <= count; at += kTogether * kLanes<V>)
    step(std::integral_constant<int, kTogether>{}, at);
  for (; at < count; at += kLanes<V>) step(std::integral_constant<int, 1>{}, at);
}

template <class V>
void gelu(const float* from, int64_t count, float* to) {
  by_runs<V>(count, [&](auto vectors, int64_t at)
                        PYLATENT_INLINE { gelu_vectors<V, vectors>(from + at, to + at); });
}

template <class V>
float exponentiate(float* scores, int count) {
  using Floats = typename V::Floats;
  Floats most = load<V>(scores), sums{};
  for (int at = kLanes<V>; at < count; at += kLanes<V>) most = V::max(most, load<V>(scores + at));
  float greatest = most[0], sum = 0;
  for (int lane = 1; lane < kLanes<V>; ++lane)
    greatest = most[lane] > greatest ? most[lane] : greatest;
  by_runs<V>(count, [&](auto vectors, int64_t at) PYLATENT_INLINE {
    Floats x[vectors];
    // Smaller weights count for nothing, and their products would be slow denormals. In this
    // order, `max` keeps a NaN.
    unroll<vectors>([&](int i) PYLATENT_INLINE {
      x[i] = V::max(V::broadcast(-64), load<V>(scores + at + i * kLanes<V>) - greatest);
    });
    powers_of_two<V, vectors>(x);
    unroll<vectors>([&](int i) PYLATENT_INLINE {
      store(scores + at + i * kLanes<V>, x[i]);
      sums += x[i];
    });
  });
  for (int lane = 0; lane < kLanes<V>; ++lane) sum += sums[lane];
  return sum;
}

}  // namespace
}  // namespace pylatent::conv
