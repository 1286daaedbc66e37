#include <immintrin.h>

#include "vae/kernel.h"

namespace pylatent::vae {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  static constexpr int rows = 6, vectors = 2;  // 12 of the 16 registers

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats widen(const uint8_t* bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
  }
  static Floats fma(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
  static Floats relu(Floats values) { return _mm256_max_ps(Floats{}, values); }
};

}  // namespace

const Kernel avx2_kernel = kernel_for<Avx2>;

}  // namespace pylatent::vae
