// The passes for x86, written once over a vector type V of 16-byte lanes.
//
// pmaddwd multiplies pairs of 16-bit numbers, but weights have 22 bits. So the high and the low
// parts of the weights get a sum each, which are joined at the end with no loss.
#pragma once

#include "common/vectors.h"
#include "image/resize/shuffles.h"

namespace pylatent::image {
namespace {

template <class V>
struct Sum {
  typename V::Vector high = V::broadcast(0), low = V::broadcast(kRounding);

  PYLATENT_INLINE void add(typename V::Vector pairs, const int16_t* halves) {
    int32_t weights[2];
    __builtin_memcpy(&weights[0], halves, 4), __builtin_memcpy(&weights[1], halves + 2, 4);
    high = V::add(high, V::multiply_pairs(pairs, V::broadcast(weights[0])));
    low = V::add(low, V::multiply_pairs(pairs, V::broadcast(weights[1])));
  }

  PYLATENT_INLINE typename V::Vector total() const { return V::join(high, low); }
};

// A lane holds one pixel of one row, so that the lanes share their weights. One load gives four
// taps. A `Count` of 0 stands for `taps.count`.
template <class V, int Count>
void along_x_with(const uint8_t* const* from, int channels, const Taps taps, uint8_t* const* to) {
  const Shuffles& shuffles = kShuffles[channels - 1];
  const auto first_pair = V::in_each_lane(shuffles.pairs[0]);
  const auto second_pair = V::in_each_lane(shuffles.pairs[1]);
  const auto packed = V::in_each_lane(shuffles.packed);
  const int64_t count = Count ? Count : taps.count;
  for (int row = 0; row < kRowsAtOnce; row += V::lanes) {
    const uint8_t* inputs[V::lanes];
    uint8_t* outputs[V::lanes];
    unroll<V::lanes>([&](auto n) { inputs[n] = from[row + n], outputs[n] = to[row + n]; });
    for (int64_t output = 0; output < taps.outputs; output += kOutputsAtOnce) {
      typename V::Vector pixels[kOutputsAtOnce];
      unroll<kOutputsAtOnce>([&](auto n) PYLATENT_INLINE {
        Sum<V> sum;
        const int16_t* halves = taps.halves + 2 * count * (output + n);
        int64_t at = int64_t{taps.firsts[output + n]} * channels;
        for (int64_t tap = 0; tap + 4 <= count; tap += 4, at += 4 * channels, halves += 8) {
          const auto bytes = V::load_lanes(inputs, at);
          sum.add(V::shuffle(bytes, first_pair), halves);
          sum.add(V::shuffle(bytes, second_pair), halves + 4);
        }
        if (count & 2) sum.add(V::shuffle(V::load_lanes(inputs, at), first_pair), halves);
        pixels[n] = sum.total();
      });
      V::store_lanes(outputs, output * channels, V::shuffle(V::to_bytes(pixels), packed));
    }
  }
}

template <class V>
void along_x(const uint8_t* const* from, int channels, const Taps& taps, uint8_t* const* to) {
  with_constant<0, 2, 4, 6, 8>(taps.count <= 8 ? taps.count : 0, [&](auto count) {
    along_x_with<V, count>(from, channels, taps, to);
  });
}

// Two rows are interleaved, and widened to four vectors of pairs. Packing undoes that order.
template <class V>
void along_y(const uint8_t* const* from, int64_t size, const Taps& taps, int64_t output,
             uint8_t* to) {
  const int64_t count = taps.count;
  const int16_t* halves = taps.halves + 2 * count * output;
  const auto zero = V::broadcast(0);
  for (int64_t at = 0; at < size; at += 16 * V::lanes) {
    Sum<V> sums[4];
    for (int64_t tap = 0; tap < count; tap += 2) {
      const auto upper = V::load(from[tap] + at), lower = V::load(from[tap + 1] + at);
      const auto left = V::zip_low(upper, lower), right = V::zip_high(upper, lower);
      sums[0].add(V::zip_low(left, zero), halves + 2 * tap);
      sums[1].add(V::zip_high(left, zero), halves + 2 * tap);
      sums[2].add(V::zip_low(right, zero), halves + 2 * tap);
      sums[3].add(V::zip_high(right, zero), halves + 2 * tap);
    }
    const typename V::Vector totals[] = {sums[0].total(), sums[1].total(), sums[2].total(),
                                         sums[3].total()};
    V::store(to + at, V::to_bytes(totals));
  }
}

}  // namespace
}  // namespace pylatent::image
