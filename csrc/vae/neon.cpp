#include <arm_neon.h>

#include "vae/kernel.h"

namespace pylatent::vae {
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
  static Floats relu(Floats values) { return vmaxq_f32(Floats{}, values); }
};

}  // namespace

const Kernel neon_kernel = kernel_for<Neon>;

}  // namespace pylatent::vae
