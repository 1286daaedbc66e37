// A vector type with AVX-512's width and register block, for a CPU that lacks AVX-512.
#pragma once

#include <cstdint>

namespace pylatent {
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
  static void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
  __attribute__((noinline)) static Floats min(Floats a, Floats b) { return a < b ? a : b; }
  __attribute__((noinline)) static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  __attribute__((noinline)) static Floats relu(Floats values) { return values < 0 ? 0 : values; }
};

}  // namespace
}  // namespace pylatent
