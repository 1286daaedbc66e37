// The kernel with AVX-512's vector width and register block, for a CPU that lacks AVX-512.
#include "vae/kernel.h"

namespace pylatent::vae {
namespace {

struct Wide {
  using Floats = float __attribute__((vector_size(64)));
  static constexpr int rows = 8, vectors = 2;

  // Not inlined, to spare the compiler.
  __attribute__((noinline)) static Floats broadcast(float value) { return value - Floats{}; }
  __attribute__((noinline)) static Floats widen(const uint8_t* bytes) {
    Floats values;
    for (int i = 0; i < 16; ++i) values[i] = bytes[i];
    return values;
  }
  __attribute__((noinline)) static Floats fma(Floats a, Floats b, Floats sum) {
    return a * b + sum;
  }
  __attribute__((noinline)) static Floats relu(Floats values) { return values < 0 ? 0 : values; }
};

}  // namespace

extern const Kernel wide_kernel = kernel_for<Wide>;

}  // namespace pylatent::vae
