// NEON has a multiply-add of 32-bit numbers, so it takes the weights whole.
#include <arm_neon.h>

#include "common/vectors.h"
#include "image/resize/shuffles.h"

namespace pylatent::image {
namespace {

uint8x16_t to_bytes(const int32x4_t* four) {
  const auto narrow = [](int32x4_t a, int32x4_t b) {
    return vqshrun_n_s16(vshrn_high_n_s32(vshrn_n_s32(a, 16), b, 16), kWeightBits - 16);
  };
  return vcombine_u8(narrow(four[0], four[1]), narrow(four[2], four[3]));
}

// A vector holds one pixel. The rows share their weights, and their sums do not wait for each
// other.
void along_x(const uint8_t* const* from, int channels, const Taps& taps, uint8_t* const* to) {
  const Shuffles& shuffles = kShuffles[channels - 1];
  const uint32x4_t pair = vreinterpretq_u32_u8(vld1q_u8(shuffles.pairs[0]));
  const uint32x4_t zeros = vdupq_n_u32(kZero * 0x01010000u);
  const uint8x16_t first = vreinterpretq_u8_u32(vorrq_u32(pair, zeros));
  const uint8x16_t second = vreinterpretq_u8_u32(vorrq_u32(vshrq_n_u32(pair, 16), zeros));
  const uint8x16_t packed = vld1q_u8(shuffles.packed);
  for (int64_t output = 0; output < taps.outputs; output += kOutputsAtOnce) {
    int32x4_t sums[kRowsAtOnce][kOutputsAtOnce];
    unroll<kOutputsAtOnce>([&](auto n) PYLATENT_INLINE {
      unroll<kRowsAtOnce>([&](auto row) { sums[row][n] = vdupq_n_s32(kRounding); });
      const int32_t* weights = taps.weights + (output + n) * taps.count;
      int64_t at = int64_t{taps.firsts[output + n]} * channels;
      for (int64_t tap = 0; tap < taps.count; tap += 2, at += 2 * channels) {
        const int32x2_t two = vld1_s32(weights + tap);
        unroll<kRowsAtOnce>([&](auto row) PYLATENT_INLINE {
          const uint8x16_t bytes = vld1q_u8(from[row] + at);
          int32x4_t& sum = sums[row][n];
          sum = vmlaq_lane_s32(sum, vreinterpretq_s32_u8(vqtbl1q_u8(bytes, first)), two, 0);
          sum = vmlaq_lane_s32(sum, vreinterpretq_s32_u8(vqtbl1q_u8(bytes, second)), two, 1);
        });
      }
    });
    unroll<kRowsAtOnce>([&](auto row) {
      vst1q_u8(to[row] + output * channels, vqtbl1q_u8(to_bytes(sums[row]), packed));
    });
  }
}

void along_y(const uint8_t* const* from, int64_t size, const Taps& taps, int64_t output,
             uint8_t* to) {
  const int32_t* weights = taps.weights + output * taps.count;
  for (int64_t at = 0; at < size; at += 16) {
    int32x4_t sums[4];
    for (int32x4_t& sum : sums) sum = vdupq_n_s32(kRounding);
    for (int64_t tap = 0; tap < taps.count; ++tap) {
      const uint8x16_t bytes = vld1q_u8(from[tap] + at);
      const uint16x8_t left = vmovl_u8(vget_low_u8(bytes)), right = vmovl_high_u8(bytes);
      const uint32x4_t wide[] = {vmovl_u16(vget_low_u16(left)), vmovl_high_u16(left),
                                 vmovl_u16(vget_low_u16(right)), vmovl_high_u16(right)};
      unroll<4>([&](auto n) {
        sums[n] = vmlaq_n_s32(sums[n], vreinterpretq_s32_u32(wide[n]), weights[tap]);
      });
    }
    vst1q_u8(to + at, to_bytes(sums));
  }
}

}  // namespace

const Kernel neon_kernel{along_x, along_y};

}  // namespace pylatent::image
