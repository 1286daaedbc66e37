// The kernel, written once over a vector type V (see common/vectors.h).
#pragma once

#include "vae/multiply.h"
#include "vae/pixels.h"
#include "vae/tiles.h"

namespace pylatent::vae {
namespace {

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
constexpr Kernel kernel_for{kLanes<V>,   kColumns<V>,    pixels_to_points<V>, to_points<V>,
                            multiply<V>, from_points<V>, fma_loop<V>};

}  // namespace
}  // namespace pylatent::vae
