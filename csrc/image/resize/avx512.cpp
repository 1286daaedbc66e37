#include <immintrin.h>

#include "image/resize/x86.h"

namespace pylatent::image {
namespace {

struct Avx512 {
  using Vector = __m512i;
  static constexpr int lanes = 4;

  static __m128i lane(const uint8_t* at) { return _mm_loadu_si128((const __m128i*)at); }
  static Vector broadcast(int32_t value) { return _mm512_set1_epi32(value); }
  static Vector in_each_lane(const uint8_t* at) { return _mm512_broadcast_i32x4(lane(at)); }
  static Vector load(const uint8_t* at) { return _mm512_loadu_si512(at); }
  static void store(uint8_t* at, Vector bytes) { _mm512_storeu_si512(at, bytes); }
  // A masked broadcast from memory needs no shuffle port, of which Intel has one at this width.
  static Vector load_lanes(const uint8_t* const* rows, int64_t at) {
    Vector bytes = in_each_lane(rows[0] + at);
    for (int n = 1; n < lanes; ++n)
      bytes = _mm512_mask_broadcast_i32x4(bytes, 15 << 4 * n, lane(rows[n] + at));
    return bytes;
  }
  static void store_lanes(uint8_t* const* rows, int64_t at, Vector bytes) {
    _mm_storeu_si128((__m128i*)(rows[0] + at), _mm512_castsi512_si128(bytes));
    _mm_storeu_si128((__m128i*)(rows[1] + at), _mm512_extracti32x4_epi32(bytes, 1));
    _mm_storeu_si128((__m128i*)(rows[2] + at), _mm512_extracti32x4_epi32(bytes, 2));
    _mm_storeu_si128((__m128i*)(rows[3] + at), _mm512_extracti32x4_epi32(bytes, 3));
  }
  static Vector shuffle(Vector bytes, Vector indices) {
    return _mm512_shuffle_epi8(bytes, indices);
  }
  static Vector zip_low(Vector a, Vector b) { return _mm512_unpacklo_epi8(a, b); }
  static Vector zip_high(Vector a, Vector b) { return _mm512_unpackhi_epi8(a, b); }
  static Vector multiply_pairs(Vector a, Vector b) { return _mm512_madd_epi16(a, b); }
  static Vector add(Vector a, Vector b) { return _mm512_add_epi32(a, b); }
  static Vector join(Vector high, Vector low) {
    return _mm512_srai_epi32(add(_mm512_slli_epi32(high, kLowBits), low), kWeightBits);
  }
  static Vector to_bytes(const Vector* four) {
    return _mm512_packus_epi16(_mm512_packs_epi32(four[0], four[1]),
                               _mm512_packs_epi32(four[2], four[3]));
  }
};

}  // namespace

const Kernel avx512_kernel{along_x<Avx512>, along_y<Avx512>};

}  // namespace pylatent::image
