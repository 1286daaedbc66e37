#include <algorithm>

#include "image/resize/kernel.h"

namespace pylatent::image {
namespace {

uint8_t to_byte(int32_t sum) { return std::clamp(sum >> kWeightBits, 0, 255); }

// Each output is a weighted sum of runs of bytes, which a compiler can vectorise.
template <class RunOf>
void blend(RunOf run_of, int64_t size, const int32_t* weights, int64_t count, uint8_t* to) {
  constexpr int64_t kBlock = 256;
  int32_t sums[kBlock];
  for (int64_t start = 0; start < size; start += kBlock) {
    const int64_t length = std::min(kBlock, size - start);
    std::fill_n(sums, length, kRounding);
    for (int64_t tap = 0; tap < count; ++tap) {
      if (!weights[tap]) continue;
      const uint8_t* run = run_of(tap) + start;
      for (int64_t at = 0; at < length; ++at) sums[at] += weights[tap] * run[at];
    }
    std::transform(sums, sums + length, to + start, to_byte);
  }
}

void along_x(const uint8_t* const* from, int channels, const Taps& taps, uint8_t* const* to) {
  for (int row = 0; row < kRowsAtOnce; ++row)
    for (int64_t output = 0; output < taps.outputs; ++output)
      blend([&](int64_t tap) { return from[row] + (taps.firsts[output] + tap) * channels; },
            channels, taps.weights + output * taps.count, taps.count, to[row] + output * channels);
}

void along_y(const uint8_t* const* from, int64_t size, const Taps& taps, int64_t output,
             uint8_t* to) {
  blend([from](int64_t tap) { return from[tap]; }, size, taps.weights + output * taps.count,
        taps.count, to);
}

}  // namespace

const Kernel portable_kernel{along_x, along_y};

}  // namespace pylatent::image
