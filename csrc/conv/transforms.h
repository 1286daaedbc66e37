// Winograd's transforms for a 3x3 filter, along one line of a tile and through all its channels.
#pragma once

#include "common/winograd.h"
#include "conv/plan.h"

namespace pylatent::conv {
namespace {

template <class V, int Stride>
struct Line;

// Four outputs from 6 products, in place of 12.
template <class V>
struct Line<V, 1> : Winograd<V, kTile + 1, 3> {};

// With a stride of 2, the outer taps are a two-tap filter over the even pixels, which takes 5
// products. The middle tap takes one for each of the 4 odd pixels.
template <class V>
struct Line<V, 2> {
  using Floats = typename V::Floats;

  template <class Read, class Write>
  PYLATENT_INLINE static void to_points(Read read, Write write) {
    Floats odd[kTile];  // read first, since a line may be transformed in place
    unroll<kTile>([&](auto i) PYLATENT_INLINE { odd[i] = read(2 * i + 1); });
    Winograd<V, kTile>::to_points([&](int i) PYLATENT_INLINE { return read(2 * i); }, write);
    unroll<kTile>([&](auto i) PYLATENT_INLINE { write(kTile + 1 + i, odd[i]); });
  }

  template <class Read, class Write>
  PYLATENT_INLINE static void from_points(Read read, Write write) {
    Winograd<V, kTile>::from_points(
        read, [&](int i, Floats sum) PYLATENT_INLINE { write(i, sum + read(kTile + 1 + i)); });
  }
};

template <class V>
void to_points(int stride, const float* const* given, float* to, int64_t to_step, int channels) {
  with_constant<1, 2>(stride, [=](auto step) {
    constexpr int points = (kTile - 1) * step + 3;
    const float* from[points];
    unroll<points>([&](auto i) PYLATENT_INLINE { from[i] = given[i]; });
    for (int64_t channel = 0; channel < channels; channel += kLanes<V>)
      Line<V, step>::to_points([&](int i) PYLATENT_INLINE { return load<V>(from[i] + channel); },
                               [&](int i, typename V::Floats value)
                                   PYLATENT_INLINE { store(to + i * to_step + channel, value); });
  });
}

template <class V, class Write>
PYLATENT_INLINE inline void line_from_points(int stride, const float* from, int64_t from_step,
                                             Range channels, Write write) {
  with_constant<1, 2>(stride, [=](auto step) {
    for (int64_t channel = channels.first; channel < channels.last; channel += kLanes<V>)
      Line<V, step>::from_points(
          [&](int i) PYLATENT_INLINE { return load<V>(from + i * from_step + channel); },
          [&](int i, typename V::Floats value) PYLATENT_INLINE { write(i, channel, value); });
  });
}

template <class V>
void from_points(int stride, const float* from, int64_t from_step, float* to, int64_t to_step,
                 Range channels) {
  line_from_points<V>(stride, from, from_step, channels,
                      [=](int i, int64_t channel, typename V::Floats value)
                          PYLATENT_INLINE { store(to + i * to_step + channel, value); });
}

template <class V>
void finish_row(int stride, const float* from, int64_t from_step, const TileRow& given,
                Range channels) {
  line_from_points<V>(stride, from, from_step, channels,
                      [row = given](int i, int64_t channel, typename V::Floats value)
                          PYLATENT_INLINE {
                            value += load<V>(row.bias + channel);
                            value += load<V>(row.addend[i] + channel);
                            store(row.out[i] + channel, row.relu ? V::relu(value) : value);
                          });
}

}  // namespace
}  // namespace pylatent::conv
