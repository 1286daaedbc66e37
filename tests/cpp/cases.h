// Random calls, and their results by the formula an element at a time. Buffers have exactly the
// size needed, so that a sanitizer sees any stray access.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "preprocess/call.h"

using namespace pylatent;

namespace {

std::mt19937_64 random_bits(2);

int64_t between(int64_t low, int64_t high) { return low + random_bits() % (high - low + 1); }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[random_bits() % choices.size()];
}

int64_t coordinate(int64_t low, int64_t high) {
  using Limits = std::numeric_limits<int64_t>;
  return between(0, 30) ? between(low, high) : one_of({Limits::min(), Limits::max()});
}

struct Case {
  Call call{};
  std::vector<uint8_t> memory, flips;
  std::vector<int64_t> boxes, shifts;
  std::vector<float> constants;
};

void lay_out_images(Case& made) {
  Call& call = made.call;
  const int64_t shape[] = {call.count, call.height, call.width, call.channels};
  int64_t* strides[] = {&call.image_stride, &call.row_stride, &call.pixel_stride,
                        &call.channel_stride};
  auto innermost_first = one_of<std::array<int, 4>>({{3, 2, 1, 0}, {3, 2, 1, 0}, {2, 1, 3, 0}});
  if (between(0, 7) == 0) std::shuffle(innermost_first.begin(), innermost_first.end(), random_bits);
  const bool irregular = between(0, 2) == 0;

  int64_t step = 1, size = 1, first = 0;
  for (const int axis : innermost_first) {
    if (irregular && between(0, 3) == 0) step += between(1, 3);
    const int64_t sign = irregular ? one_of({1, 1, 1, 1, -1, -1, 0}) : 1;
    *strides[axis] = sign * step;
    size += std::abs(sign) * step * (shape[axis] - 1);
    if (sign < 0) first += step * (shape[axis] - 1);
    step *= shape[axis];
  }
  made.memory.resize(size);
  for (uint8_t& byte : made.memory) byte = static_cast<uint8_t>(random_bits());
  call.images = made.memory.data() + first;
}

Case random_case(bool large) {
  Case made;
  Call& call = made.call;
  call.count = large ? 2 : between(1, 3);
  call.height = large ? between(130, 200) : between(1, 9);
  call.width = large ? 256 : between(0, 1) ? between(1, 70) : one_of({16, 32, 64});
  call.channels = one_of({1, 2, 3, 3, 3, 4, 4, 9});
  call.dtype = one_of({DType::float32, DType::float16, DType::bfloat16});
  call.channels_last = between(0, 1);
  lay_out_images(made);

  // The extreme gains reach subnormal and infinite results.
  const float gain = one_of({1.f / 255, 1.f / 58, -0.3f, 1e-7f, 400.f, 1e-40f});
  made.constants.resize(3 * call.channels);
  for (int64_t c = 0; c < call.channels; ++c) {
    made.constants[c] = between(0, 2550) / 10.f;
    made.constants[call.channels + c] = gain * between(10, 20) / 10;
    made.constants[2 * call.channels + c] = between(0, 510) / 2.f;
  }
  for (int64_t n = 0; n < call.count; ++n) {
    for (int corner = 0; corner < 2; ++corner) {
      made.boxes.push_back(coordinate(corner - 3, call.height + 2));
      made.boxes.push_back(coordinate(corner - 3, call.width + 2));
    }
    const int64_t reach = one_of<int64_t>({1, 4, call.width + 1});
    made.shifts.push_back(coordinate(-3, 3));
    made.shifts.push_back(coordinate(-reach, reach));
    made.flips.push_back(between(0, 1));
  }
  call.constants = made.constants.data();
  if (between(0, 1)) call.boxes = made.boxes.data();
  if (between(0, 1)) call.shifts = made.shifts.data();
  if (between(0, 1)) call.flips = made.flips.data();
  return made;
}

float formula(const Call& call, int64_t n, int64_t c, int64_t y, int64_t x) {
  __int128 row = y, column = call.flips && call.flips[n] ? call.width - 1 - x : x;
  if (call.shifts) row += call.shifts[2 * n], column += call.shifts[2 * n + 1];
  bool filled = row < 0 || row >= call.height || column < 0 || column >= call.width;
  if (call.boxes) {
    const int64_t* box = call.boxes + 4 * n;
    filled |= y >= box[0] && x >= box[1] && y < box[2] && x < box[3];
  }
  const float value = filled ? call.constants[2 * call.channels + c]
                             : call.images[n * call.image_stride + row * call.row_stride +
                                           column * call.pixel_stride + c * call.channel_stride];
  return (value - call.constants[c]) * call.constants[call.channels + c];
}

// By floating-point arithmetic, where the kernels use instructions or bit tricks.
uint32_t bits_of(float value, DType dtype) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  if (dtype == DType::float32) return bits;
  const int fraction = dtype == DType::float16 ? 10 : 7, bias = (1 << (14 - fraction)) - 1;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const double steps = std::nearbyint(std::ldexp(std::fabs(double{value}), fraction - exponent));
  const uint32_t magnitude = ((exponent + bias - 1) << fraction) + static_cast<uint32_t>(steps);
  return (bits >> 16 & 0x8000) | std::min<uint32_t>(magnitude, (2 * bias + 1) << fraction);
}

std::vector<uint8_t> expected_bytes(const Call& call) {
  const int width = call.dtype == DType::float32 ? 4 : 2;
  const int64_t plane = call.height * call.width, count = call.count * call.channels * plane;
  std::vector<uint8_t> bytes(count * width);
  for (int64_t at = 0; at < count; ++at) {
    const int64_t c = (call.channels_last ? at : at / plane) % call.channels;
    const int64_t pixel = (call.channels_last ? at / call.channels : at) % plane;
    const float value =
        formula(call, at / plane / call.channels, c, pixel / call.width, pixel % call.width);
    const uint32_t bits = bits_of(value, call.dtype);
    std::memcpy(&bytes[at * width], &bits, width);
  }
  return bytes;
}

// Whether run(call) gives `expected`, into memory that starts `misalignment` past a cache line.
template <class Run>
bool gives(const std::vector<uint8_t>& expected, Call call, size_t misalignment, Run run) {
  void* block = nullptr;
  if (posix_memalign(&block, 64, misalignment + expected.size())) std::abort();
  const std::unique_ptr<void, void (*)(void*)> owner(block, std::free);
  call.out = std::memset(static_cast<uint8_t*>(block) + misalignment, 0xab, expected.size());
  run(call);
  return std::memcmp(call.out, expected.data(), expected.size()) == 0;
}

}  // namespace
