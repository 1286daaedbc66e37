#include <immintrin.h>

#include "preprocess/cpu/kernel.h"

namespace pylatent::cpu {
namespace {

struct Avx512 {
  static constexpr int lanes = 16;
  static constexpr bool can_stream = true;
  using Words = uint32_t __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(64)));

  static Words lane_numbers() {
    return Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  }
  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats to_floats(Words values) { return _mm512_cvtepi32_ps(__m512i(values)); }

  static Words permute(Words words, Words order) {
    return Words(_mm512_permutexvar_epi32(__m512i(order), __m512i(words)));
  }
  // Within each 16-byte quarter; an index of 0x80 gives zero.
  static Words shuffle_bytes(Words bytes, Words order) {
    return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(order)));
  }

  static Words reverse(Words pixels) { return permute(pixels, 15 - lane_numbers()); }
  static Floats channel(Words pixels, int c) {
    return to_floats(shuffle_bytes(pixels, lane_numbers() % 4 * 4 + (0x80808000 + c)));
  }

  template <int C>
  static Words load_pixels(const uint8_t* from) {
    if constexpr (C == 1) {
      return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
    } else if constexpr (C == 3) {
      // Twelve words, three per quarter, then spread to one pixel per lane.
      const Words dealt = permute(Words(_mm512_maskz_loadu_epi32(0x0fff, from)),
                                  lane_numbers() - lane_numbers() / 4);
      return shuffle_bytes(dealt, lane_numbers() % 4 * 0x030303 + 0x80020100);
    } else {
      return load<Words>(from);
    }
  }

  template <int C>
  static void store_pixels(uint8_t* to, Words pixels) {
    if constexpr (C == 3) {
      const auto squeeze = Words(_mm512_set4_epi32(0, 0x0e0d0c0a, 0x09080605, 0x04020100));
      pixels = permute(shuffle_bytes(pixels, squeeze), lane_numbers() + lane_numbers() / 3);
    }
    std::memcpy(to, &pixels, sizeof pixels);
  }

  static __m256i to_half(Floats values) {
    return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
  // Not vcvtneps2bf16: it flushes subnormals, which torch keeps.
  static __m256i to_bfloat(Floats values) {
    return _mm512_cvtepi32_epi16(__m512i(round_to_bfloat(Words(values))));
  }

  static void stream(float* to, Floats values) { _mm512_stream_ps(to, values); }
  static void stream(void* to, __m256i halves) {
    _mm256_stream_si256(static_cast<__m256i*>(to), halves);
  }
  static void finish_streaming() { _mm_sfence(); }
};

}  // namespace

void avx512_kernel(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  run<Avx512>(plan, first, last, staging);
}

}  // namespace pylatent::cpu
