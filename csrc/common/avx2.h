// The vector type of AVX2 with FMA, as common/vectors.h describes it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace pylatent {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  static constexpr int rows = 6, vectors = 2;  // 12 of the 16 registers

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats widen(const uint8_t* bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
  }
  static Floats fma(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
  // Left to choose, the compiler moves the sums between its few registers, and spills some.
  static void add_product(Floats& sum, Floats a, Floats b) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats relu(Floats values) { return _mm256_max_ps(Floats{}, values); }
};

}  // namespace
}  // namespace pylatent
