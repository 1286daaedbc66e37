// What a float kernel asks of an instruction set's type V, and the loops that it is written with.
//
// V has a vector of `Floats` with the ordinary operators, `broadcast`, `fma`, `add_product`, `min`,
// `max`, `widen` for bytes, and a `relu` that keeps a NaN. It states the block of sums that fills
// its registers: `rows` tiles by `vectors` vectors.
#pragma once

#include <type_traits>
#include <utility>

#define PYLATENT_INLINE __attribute__((always_inline))

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace pylatent {
namespace {

template <class V>
constexpr int kLanes = sizeof(typename V::Floats) / sizeof(float);

// The width of a panel of weights.
template <class V>
constexpr int kColumns = V::vectors * kLanes<V>;

template <class V>
PYLATENT_INLINE inline typename V::Floats load(const float* from) {
  typename V::Floats values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

template <class Floats>
PYLATENT_INLINE inline void store(float* to, Floats values) {
  __builtin_memcpy(to, &values, sizeof values);
}

template <class Step, int... I>
PYLATENT_INLINE inline void unroll([[maybe_unused]] Step step, std::integer_sequence<int, I...>) {
  (step(std::integral_constant<int, I>{}), ...);
}

// Calls step(0) to step(N - 1), with compile-time numbers.
template <int N, class Step>
PYLATENT_INLINE inline void unroll(Step step) {
  unroll(step, std::make_integer_sequence<int, N>{});
}

// The same if Unrolled, and otherwise a loop.
template <int N, bool Unrolled, class Step>
PYLATENT_INLINE inline void repeat(Step step) {
  if constexpr (Unrolled) {
    unroll<N>(step);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < N; ++i) step(i);
  }
}

// One step of a matrix product in registers: each row's value times each vector of weights.
// `Pinned` sums stay in their registers. That helps only a loop that is short of registers.
template <class V, int Rows, int Width, bool Pinned = false, class Value, class Weights>
PYLATENT_INLINE inline void add_products(typename V::Floats* sums, Value value, Weights weights) {
  unroll<Rows * Width>([&](auto i) PYLATENT_INLINE {
    const auto a = V::broadcast(value(i / Width)), b = load<V>(weights(i % Width));
    if constexpr (Pinned) V::add_product(sums[i], a, b);
    if constexpr (!Pinned) sums[i] = V::fma(a, b, sums[i]);
  });
}

// Calls function(value) with a compile-time number, for a value among those listed.
template <int... Values, class Function>
void with_constant(int value, Function function) {
  ((value == Values ? function(std::integral_constant<int, Values>{}) : void()), ...);
}

// Hides the sum from the compiler, which would otherwise keep every address of a tile on the stack.
template <class T>
PYLATENT_INLINE inline void advance(T*& pointer, long step) {
  pointer += step;
  asm volatile("" : "+r"(pointer));
}

}  // namespace
}  // namespace pylatent
