// The two passes of a resize, as each instruction set supplies them.
#pragma once

#include <cstdint>

namespace pylatent::image {

constexpr int kWeightBits = 22, kLowBits = 11;
constexpr int32_t kRounding = 1 << (kWeightBits - 1);
constexpr int kOutputsAtOnce = 4, kRowsAtOnce = 4, kMaxVectorChannels = 4;
constexpr int64_t kRowSlack = 64;  // a kernel may read and write this many bytes past a row's end

// Output i is the sum over t < count of weights[i * count + t] * input[firsts[i] + t]. `count` is
// even, so a window's last input may lie past the end, with a weight of 0. Outputs with no weight
// follow, up to a multiple of kOutputsAtOnce.
struct Taps {
  const int32_t* firsts;
  const int32_t* weights;
  // For each two taps: the high parts of both weights, and then their kLowBits low bits.
  const int16_t* halves;
  int64_t outputs, count;
};

struct Kernel {
  // Resizes kRowsAtOnce rows of interleaved channels. A row may be given several times.
  void (*along_x)(const uint8_t* const* from, int channels, const Taps& taps, uint8_t* const* to);
  // Writes one output row, of `size` bytes, from the rows of its window.
  void (*along_y)(const uint8_t* const* from, int64_t size, const Taps& taps, int64_t output,
                  uint8_t* to);
};

// Only the portable one takes more than kMaxVectorChannels along x.
extern const Kernel portable_kernel, avx2_kernel, avx512_kernel, neon_kernel;

}  // namespace pylatent::image
