// Byte shuffles between packed pixels and 16-byte vectors. An index of kZero gives 0.
#pragma once

#include "image/resize/kernel.h"

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace pylatent::image {
namespace {

constexpr uint8_t kZero = 0x80;

struct Shuffles {
  // Of the pixels 0 and 1, and of 2 and 3: each channel of both, side by side, as 16-bit numbers.
  uint8_t pairs[2][16];
  uint8_t packed[16];  // from four pixels of four bytes each

  constexpr Shuffles(int channels) : pairs(), packed() {
    for (int at = 0; at < 16; ++at) {
      const int channel = at / 4, pixel = at / 2 % 2;
      for (int pair = 0; pair < 2; ++pair)
        pairs[pair][at] =
            at % 2 || channel >= channels ? kZero : (2 * pair + pixel) * channels + channel;
      packed[at] = at < 4 * channels ? at / channels * 4 + at % channels : kZero;
    }
  }
};

constexpr Shuffles kShuffles[kMaxVectorChannels] = {1, 2, 3, 4};

}  // namespace
}  // namespace pylatent::image
