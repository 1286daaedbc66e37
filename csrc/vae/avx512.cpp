#include <immintrin.h>

#include "vae/kernel.h"

namespace pylatent::vae {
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
  static Floats relu(Floats values) { return _mm512_max_ps(Floats{}, values); }
};

}  // namespace

const Kernel avx512_kernel = kernel_for<Avx512>;

}  // namespace pylatent::vae
