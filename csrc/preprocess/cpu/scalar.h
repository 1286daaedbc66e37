// The one-lane "vector" of the portable kernel.
//
// It also defines what an instruction set provides. `Words` holds a pixel in each 32-bit lane,
// channel c in byte c. Words and Floats take the ordinary operators, lane by lane.
#pragma once

#include <cstdint>
#include <cstring>

#include "preprocess/rounding.h"

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace pylatent::cpu {
namespace {

template <class Value>
Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Calls step(x) on vectors that cover [0, length). The last one steps back to end on the edge.
template <class V, class Step>
void each_vector(int64_t length, Step step) {
  const int64_t last = length - V::lanes;
  for (int64_t x = 0; x < last; x += V::lanes) step(x);
  step(last);
}

struct Scalar {
  static constexpr int lanes = 1;
  static constexpr bool can_stream = false;
  using Words = uint32_t;
  using Floats = float;

  static Words lane_numbers() { return 0; }
  static Floats broadcast(float value) { return value; }
  static Words reverse(Words pixels) { return pixels; }
  static Floats channel(Words pixels, int c) { return static_cast<int>(pixels >> 8 * c & 255); }
  static Floats to_floats(Words values) { return static_cast<int>(values); }

  // Reads exactly lanes * C bytes.
  template <int C>
  static Words load_pixels(const uint8_t* from) {
    Words pixel = 0;
    for (int c = 0; c < C; ++c) pixel |= Words{from[c]} << 8 * c;
    return pixel;
  }

  // For 3 or 4 channels. May write up to 4 * lanes bytes.
  template <int C>
  static void store_pixels(uint8_t* to, Words pixels) {
    for (int c = 0; c < C; ++c) to[c] = static_cast<uint8_t>(pixels >> 8 * c);
  }

  static uint16_t to_bfloat(Floats value) {
    return static_cast<uint16_t>(round_to_bfloat(bit_cast<Words>(value)));
  }

  static uint16_t to_half(Floats value) { return round_to_half(value); }
};

}  // namespace
}  // namespace pylatent::cpu
