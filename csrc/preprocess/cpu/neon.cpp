#include <arm_neon.h>

#include "preprocess/cpu/kernel.h"

namespace pylatent::cpu {
namespace {

struct Neon {
  static constexpr int lanes = 4;
  static constexpr bool can_stream = false;
  using Words = uint32x4_t;
  using Floats = float32x4_t;

  static Words lane_numbers() { return Words{0, 1, 2, 3}; }
  static Floats broadcast(float value) { return vdupq_n_f32(value); }
  static Floats to_floats(Words values) { return vcvtq_f32_u32(values); }

  // An index of 0x80 gives zero.
  static Words shuffle_bytes(Words bytes, Words order) {
    return Words(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(order)));
  }

  static Words reverse(Words pixels) {
    return shuffle_bytes(pixels, Words{12, 8, 4, 0} * 0x01010101 + 0x03020100);
  }
  static Floats channel(Words pixels, int c) {
    return to_floats(shuffle_bytes(pixels, lane_numbers() * 4 + (0x80808000 + c)));
  }

  template <int C>
  static Words load_pixels(const uint8_t* from) {
    if constexpr (C == 1) {
      return shuffle_bytes(vdupq_n_u32(load<uint32_t>(from)), lane_numbers() + 0x80808000);
    } else if constexpr (C == 3) {
      // Bytes 0-7 and 4-11, so that nothing past the four pixels is read.
      const auto bytes = Words(vcombine_u8(vld1_u8(from), vld1_u8(from + 4)));
      return shuffle_bytes(bytes, Words{0, 3, 10, 13} * 0x010101 + 0x80020100);
    } else {
      return load<Words>(from);
    }
  }

  template <int C>
  static void store_pixels(uint8_t* to, Words pixels) {
    if constexpr (C == 3)
      pixels = shuffle_bytes(pixels, Words{0x04020100, 0x09080605, 0x0e0d0c0a, 0});
    std::memcpy(to, &pixels, sizeof pixels);
  }

  static float16x4_t to_half(Floats values) { return vcvt_f16_f32(values); }
  static uint16x4_t to_bfloat(Floats values) { return vmovn_u32(round_to_bfloat(Words(values))); }
};

}  // namespace

void neon_kernel(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  run<Neon>(plan, first, last, staging);
}

}  // namespace pylatent::cpu
