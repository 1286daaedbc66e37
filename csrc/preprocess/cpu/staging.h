// Rows that cannot be converted where they lie are first copied, as bytes, to a buffer in L1.
#pragma once

#include "preprocess/call.h"
#include "preprocess/cpu/scalar.h"

namespace pylatent::cpu {
namespace {

// Packs a row of 3 or 4 channels from interleaved or planar memory, mirrored if asked.
template <class V, int C>
[[gnu::flatten]] void pack_pixels(const Call& call, const uint8_t* from, int64_t count, bool mirror,
                                  uint8_t* to) {
  const bool planar = call.pixel_stride == 1;
  const int64_t plane = call.channel_stride;
  each_vector<V>(count, [=](int64_t x) {
    const int64_t at = mirror ? count - V::lanes - x : x;
    typename V::Words pixels{};
    if (planar) {
      for (int c = 0; c < C; ++c)
        pixels |= V::template load_pixels<1>(from + c * plane + at) << 8 * c;
    } else {
      pixels = V::template load_pixels<C>(from + at * C);
    }
    V::template store_pixels<C>(to + x * C, mirror ? V::reverse(pixels) : pixels);
  });
}

// Copies the visible part of a row to `staging`: packed, shifted and mirrored.
template <class V>
void stage_row(const Call& call, const uint8_t* row, int64_t channels, int64_t dx, bool mirror,
               uint8_t* staging) {
  const int64_t count = call.width - (dx < 0 ? -dx : dx);
  if (count == 0) return;
  const int64_t pixel_stride = call.pixel_stride, channel_stride = call.channel_stride;
  const uint8_t* from = row + (dx > 0 ? dx : 0) * pixel_stride;
  uint8_t* to = staging + ((dx < 0) != mirror ? call.width - count : 0) * channels;

  if (count >= V::lanes &&
      (pixel_stride == 1 || (pixel_stride == channels && channel_stride == 1))) {
    if (channels == 3) return pack_pixels<V, 3>(call, from, count, mirror, to);
    if (channels == 4) return pack_pixels<V, 4>(call, from, count, mirror, to);
  }
  const int64_t step = mirror ? -pixel_stride : pixel_stride;
  if (mirror) from += (count - 1) * pixel_stride;
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t x = 0; x < count; ++x) to[x * channels + c] = from[c * channel_stride + x * step];
  }
}

}  // namespace
}  // namespace pylatent::cpu
