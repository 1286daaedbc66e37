#include "preprocess/draws.h"

#include <algorithm>

namespace pylatent {
namespace {

// One step of SplitMix64.
uint64_t mix(uint64_t state) {
  state += 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

// Each decision has its own counter, so turning one augmentation on never changes another.
enum Counter : uint64_t { kApply, kBoxRow, kBoxColumn, kShiftRow, kShiftColumn, kFlip };

}  // namespace

void draw(const Augmentation& augmentation, uint64_t seed, uint64_t epoch, const int64_t* ids,
          int64_t count, int64_t* boxes, int64_t* shifts, uint8_t* flips) {
  const auto [height, width, size, probability, inside, padding] = augmentation;
  const uint64_t epoch_key = mix(mix(seed) ^ epoch);
  const int64_t half = size / 2, margin = inside ? half : 0, even = 1 - size % 2;

  for (int64_t n = 0; n < count; ++n) {
    const uint64_t key = mix(epoch_key ^ static_cast<uint64_t>(ids[n]));
    // Uniform on [0, bound), for a bound of at most 2^32.
    const auto below = [key](Counter counter, uint64_t bound) {
      return static_cast<int64_t>((mix(key + counter) >> 32) * bound >> 32);
    };
    const int64_t top = margin + below(kBoxRow, height + even - 2 * margin) - half;
    const int64_t left = margin + below(kBoxColumn, width + even - 2 * margin) - half;
    const bool applied = size > 0 && below(kApply, uint64_t{1} << 32) < probability * 0x1p32;
    boxes[4 * n] = applied ? std::max<int64_t>(top, 0) : 0;
    boxes[4 * n + 1] = applied ? std::max<int64_t>(left, 0) : 0;
    boxes[4 * n + 2] = applied ? std::min(top + size, height) : 0;
    boxes[4 * n + 3] = applied ? std::min(left + size, width) : 0;
    shifts[2 * n] = below(kShiftRow, 2 * padding + 1) - padding;
    shifts[2 * n + 1] = below(kShiftColumn, 2 * padding + 1) - padding;
    flips[n] = static_cast<uint8_t>(below(kFlip, 2));
  }
}

}  // namespace pylatent
