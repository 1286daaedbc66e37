// float32 to the half types, to nearest-even. The formula never yields a NaN to take care of.
#pragma once

#include <cstring>

#include "preprocess/call.h"

namespace pylatent {
namespace {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class To, class From>
PYLATENT_ANYWHERE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// For a float's bits or a vector of them. The result is in the low half of each.
template <class Words>
PYLATENT_ANYWHERE Words round_to_bfloat(Words bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

PYLATENT_ANYWHERE uint16_t round_to_half(float value) {
#ifdef __CUDA_ARCH__
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t finite = bits < bit_cast<uint32_t>(0x1p-14f) ? subnormal : normal;
  return static_cast<uint16_t>(sign | (bits < bit_cast<uint32_t>(0x1p16f) ? finite : 0x7c00));
#endif
}

}  // namespace
}  // namespace pylatent
