// What is done to single values and pixels: scaling, moments and maxima.
#pragma once

#include "conv/activations.h"

namespace pylatent::conv {
namespace {

template <class V, int Count, class T>
PYLATENT_INLINE inline void scale_vectors(const T* from, const Scaling& scaling, int64_t at,
                                          float* to) {
  typename V::Floats x[Count];
  unroll<Count>([&](auto i) PYLATENT_INLINE {
    constexpr int lane = i * kLanes<V>;
    if constexpr (std::is_same_v<T, float>) x[i] = load<V>(from + lane);
    if constexpr (std::is_same_v<T, uint8_t>) x[i] = V::widen(from + lane);
    x[i] = V::fma(x[i] - load<V>(scaling.mean + at + lane), load<V>(scaling.gain + at + lane),
                  load<V>(scaling.bias + at + lane));
  });
  if (scaling.activation == Activation::silu) silu<V, Count>(x);
  if (scaling.activation == Activation::relu)
    unroll<Count>([&](auto i) PYLATENT_INLINE { x[i] = V::relu(x[i]); });
  unroll<Count>([&](auto i) PYLATENT_INLINE { store(to + i * kLanes<V>, x[i]); });
}

// The scaling's arrays may be read up to the end of the line that `count` ends in.
template <class V, class T>
void scale(const T* from, const Scaling& given, int64_t count, float* to) {
  constexpr int lanes = kLanes<V>;
  const Scaling scaling = given;
  int64_t at = 0;
  for (; at + kTogether * lanes <= count; at += kTogether * lanes)
    scale_vectors<V, kTogether>(from + at, scaling, at, to + at);
  for (; at + lanes <= count; at += lanes) scale_vectors<V, 1>(from + at, scaling, at, to + at);
  if (at == count) return;
  T rest[lanes] = {};
  float scaled[lanes];
  __builtin_memcpy(rest, from + at, (count - at) * sizeof(T));
  scale_vectors<V, 1>(rest, scaling, at, scaled);
  __builtin_memcpy(to + at, scaled, (count - at) * sizeof(float));
}

// Merges the new pixels' own mean and squares into the old, so that no large squares cancel.
template <class V>
void add_moments(const float* const* pixels, int count, Range channels, Moments& moments) {
  using Floats = typename V::Floats;
  constexpr int width = kLine / kLanes<V>;
  const float share = float(count) / (moments.count + count), weight = share * moments.count;
  for (int channel = channels.first; channel < channels.last; channel += kLine) {
    Floats means[width] = {}, squares[width] = {};
    for (int i = 0; i < count; ++i)
      unroll<width>([&](auto j) PYLATENT_INLINE {
        means[j] += load<V>(pixels[i] + channel + j * kLanes<V>);
      });
    for (Floats& mean : means) mean /= float(count);
    for (int i = 0; i < count; ++i)
      unroll<width>([&](auto j) PYLATENT_INLINE {
        const Floats deviation = load<V>(pixels[i] + channel + j * kLanes<V>) - means[j];
        squares[j] = V::fma(deviation, deviation, squares[j]);
      });
    unroll<width>([&](auto j) PYLATENT_INLINE {
      float *mean = moments.mean + channel + j * kLanes<V>,
            *sum = moments.squares + channel + j * kLanes<V>;
      const Floats change = means[j] - load<V>(mean);
      store(mean, load<V>(mean) + change * share);
      store(sum, load<V>(sum) + (squares[j] + change * weight * change));
    });
  }
  moments.count += count;
}

// As in torch, a NaN is greater than any number.
template <class V>
void maximum(const float* const* pixels, int count, int channels, float* to) {
  for (int channel = 0; channel < channels; channel += kLanes<V>) {
    auto most = load<V>(pixels[0] + channel);
    auto is_nan = most != most;
    for (int i = 1; i < count; ++i) {
      const auto values = load<V>(pixels[i] + channel);
      most = V::max(most, values);
      is_nan |= values != values;
    }
    store(to + channel, (decltype(is_nan))most | is_nan);
  }
}

}  // namespace
}  // namespace pylatent::conv
