// The AVX-512 resize over SIMDe's portable intrinsics, for a CPU that lacks AVX-512.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 misdeclares the first, and lacks the second.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_srai_epi32
#define _mm512_srai_epi32(words, bits) __m512i(SignedWords(words) >> (bits))
using SignedWords = int32_t __attribute__((vector_size(64)));

// The include guards of GCC's and Clang's <immintrin.h>.
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H

#define avx512_kernel emulated_avx512_kernel
#include "image/resize/avx512.cpp"
