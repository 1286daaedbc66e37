#include <immintrin.h>

#include "preprocess/cpu/kernel.h"

namespace pylatent::cpu {
namespace {

struct Avx2 {
  static constexpr int lanes = 8;
  static constexpr bool can_stream = true;
  using Words = uint32_t __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));

  static Words lane_numbers() { return Words{0, 1, 2, 3, 4, 5, 6, 7}; }
  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats to_floats(Words values) { return _mm256_cvtepi32_ps(__m256i(values)); }

  static Words permute(Words words, Words order) {
    return Words(_mm256_permutevar8x32_epi32(__m256i(words), __m256i(order)));
  }
  // Within each 16-byte half; an index of 0x80 gives zero.
  static Words shuffle_bytes(Words bytes, Words order) {
    return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(order)));
  }

  static Words reverse(Words pixels) { return permute(pixels, 7 - lane_numbers()); }
  static Floats channel(Words pixels, int c) {
    return to_floats(shuffle_bytes(pixels, lane_numbers() % 4 * 4 + (0x80808000 + c)));
  }

  template <int C>
  static Words load_pixels(const uint8_t* from) {
    if constexpr (C == 1) {
      return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
    } else if constexpr (C == 3) {
      // Bytes 0-15 and 8-23: each half then holds its four pixels, and nothing past them is read.
      const __m256i halves = _mm256_set_m128i(load<__m128i>(from + 8), load<__m128i>(from));
      return shuffle_bytes(Words(halves), Words{0, 3, 6, 9, 4, 7, 10, 13} * 0x010101 + 0x80020100);
    } else {
      return load<Words>(from);
    }
  }

  template <int C>
  static void store_pixels(uint8_t* to, Words pixels) {
    if constexpr (C == 3) {
      const Words squeeze{0x04020100, 0x09080605, 0x0e0d0c0a, 0,
                          0x04020100, 0x09080605, 0x0e0d0c0a, 0};
      pixels = permute(shuffle_bytes(pixels, squeeze), Words{0, 1, 2, 4, 5, 6, 0, 0});
    }
    std::memcpy(to, &pixels, sizeof pixels);
  }

  static __m128i to_half(Floats values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
  static __m128i to_bfloat(Floats values) {
    const auto rounded = __m256i(round_to_bfloat(Words(values)));
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
  }

  static void stream(float* to, Floats values) { _mm256_stream_ps(to, values); }
  static void stream(void* to, __m128i halves) {
    _mm_stream_si128(static_cast<__m128i*>(to), halves);
  }
  static void finish_streaming() { _mm_sfence(); }
};

}  // namespace

void avx2_kernel(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  run<Avx2>(plan, first, last, staging);
}

}  // namespace pylatent::cpu
