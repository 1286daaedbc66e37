#include <arm_neon.h>

#include "encoder/kernel.h"

namespace pylatent::encoder {
namespace {

struct Neon {
  using Floats = float __attribute__((vector_size(16)));
  static constexpr int rows = 6, vectors = 4;  // 24 of the 32 registers

  static Floats broadcast(float value) { return vdupq_n_f32(value); }
  static Floats fma(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
  static Floats relu(Floats values) { return vmaxq_f32(Floats{}, values); }
};

}  // namespace

const Kernel neon_kernel = kernel_for<Neon>;

}  // namespace pylatent::encoder
