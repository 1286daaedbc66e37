// The vector type of AVX-512, as common/vectors.h describes it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace pylatent {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  static constexpr int rows = 8, vectors = 2;  // the narrowest layers have 32 channels

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats widen(const uint8_t* bytes) {
    return _mm512_cvtepi32_ps(
        _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
  }
  static Floats fma(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
  static void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Floats relu(Floats values) { return _mm512_max_ps(Floats{}, values); }
};

}  // namespace
}  // namespace pylatent
