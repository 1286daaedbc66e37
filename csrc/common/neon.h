// The vector type of NEON, as common/vectors.h describes it.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace pylatent {
namespace {

struct Neon {
  using Floats = float __attribute__((vector_size(16)));
  static constexpr int rows = 6, vectors = 4;  // 24 of the 32 registers

  static Floats broadcast(float value) { return vdupq_n_f32(value); }
  static Floats widen(const uint8_t* bytes) {
    uint32_t four;
    __builtin_memcpy(&four, bytes, 4);
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
  }
  static Floats fma(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
  static void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
  static Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
  static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  static Floats relu(Floats values) { return vmaxq_f32(Floats{}, values); }
};

}  // namespace
}  // namespace pylatent
