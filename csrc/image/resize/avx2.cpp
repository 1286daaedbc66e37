#include <immintrin.h>

#include "image/resize/x86.h"

namespace pylatent::image {
namespace {

struct Avx2 {
  using Vector = __m256i;
  static constexpr int lanes = 2;

  static __m128i lane(const uint8_t* at) { return _mm_loadu_si128((const __m128i*)at); }
  static Vector broadcast(int32_t value) { return _mm256_set1_epi32(value); }
  static Vector in_each_lane(const uint8_t* at) { return _mm256_broadcastsi128_si256(lane(at)); }
  static Vector load(const uint8_t* at) { return _mm256_loadu_si256((const Vector*)at); }
  static void store(uint8_t* at, Vector bytes) { _mm256_storeu_si256((Vector*)at, bytes); }
  static Vector load_lanes(const uint8_t* const* rows, int64_t at) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(lane(rows[0] + at)), lane(rows[1] + at),
                                   1);
  }
  static void store_lanes(uint8_t* const* rows, int64_t at, Vector bytes) {
    _mm_storeu_si128((__m128i*)(rows[0] + at), _mm256_castsi256_si128(bytes));
    _mm_storeu_si128((__m128i*)(rows[1] + at), _mm256_extracti128_si256(bytes, 1));
  }
  static Vector shuffle(Vector bytes, Vector indices) {
    return _mm256_shuffle_epi8(bytes, indices);
  }
  static Vector zip_low(Vector a, Vector b) { return _mm256_unpacklo_epi8(a, b); }
  static Vector zip_high(Vector a, Vector b) { return _mm256_unpackhi_epi8(a, b); }
  static Vector multiply_pairs(Vector a, Vector b) { return _mm256_madd_epi16(a, b); }
  static Vector add(Vector a, Vector b) { return _mm256_add_epi32(a, b); }
  static Vector join(Vector high, Vector low) {
    return _mm256_srai_epi32(add(_mm256_slli_epi32(high, kLowBits), low), kWeightBits);
  }
  static Vector to_bytes(const Vector* four) {
    return _mm256_packus_epi16(_mm256_packs_epi32(four[0], four[1]),
                               _mm256_packs_epi32(four[2], four[3]));
  }
};

}  // namespace

const Kernel avx2_kernel{along_x<Avx2>, along_y<Avx2>};

}  // namespace pylatent::image
