// Random numbers that depend on nothing but a seed, an epoch and a sample's id.
#pragma once

#include <cstdint>

namespace pylatent {

// Each decision has its own counter, so turning one augmentation on never changes another.
enum Counter : uint64_t { kApply, kBoxRow, kBoxColumn, kShiftRow, kShiftColumn, kFlip, kFirstCrop };

class Draws {
 public:
  Draws(uint64_t seed, uint64_t epoch, int64_t id)
      : key_(mix(mix(mix(seed) ^ epoch) ^ static_cast<uint64_t>(id))) {}

  // Uniform on [0, bound), for a bound of at most 2^32.
  int64_t below(uint64_t counter, uint64_t bound) const {
    return static_cast<int64_t>((mix(key_ + counter) >> 32) * bound >> 32);
  }

  double between(uint64_t counter, double low, double high) const {
    return low + (high - low) * (mix(key_ + counter) >> 11) * 0x1p-53;
  }

 private:
  // One step of SplitMix64.
  static uint64_t mix(uint64_t state) {
    state += 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return state ^ state >> 31;
  }

  uint64_t key_;
};

}  // namespace pylatent
