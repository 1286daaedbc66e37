#include "image/resize.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace pylatent::image {
namespace {

#define INLINE inline __attribute__((always_inline))

constexpr int kBits = 22;
constexpr int32_t kHalf = 1 << (kBits - 1);
using Pixel = int32_t __attribute__((vector_size(16)));

INLINE void to_bytes(const int32_t* __restrict sums, int64_t count, uint8_t* __restrict to) {
  for (int64_t at = 0; at < count; ++at) to[at] = std::min(std::max(sums[at] >> kBits, 0), 255);
}

// Along y: each output is a weighted sum of whole rows.
INLINE void of_rows(const uint8_t* from, int64_t inner, const Windows& windows,
                    int32_t* __restrict sums, uint8_t* to) {
  for (int64_t output = 0; output < windows.outputs; ++output) {
    std::fill_n(sums, inner, kHalf);
    for (int64_t tap = 0; tap < windows.taps; ++tap) {
      const int32_t weight = windows.weights[output * windows.taps + tap];
      const uint8_t* __restrict row = from + (windows.firsts[output] + tap) * inner;
      if (weight)
        for (int64_t at = 0; at < inner; ++at) sums[at] += weight * row[at];
    }
    to_bytes(sums, inner, to + output * inner);
  }
}

// Along x: a pixel is one vector, whose spare lanes the next pixel overwrites. kRows rows go
// together, so that they share each weight and their sums do not wait for each other.
constexpr int kRows = 4;
constexpr int kLanes = 4;

INLINE void of_pixels(const int32_t* wide, int64_t wide_row, int64_t inner, const Windows windows,
                      int32_t* sums, int64_t sums_row) {
  for (int64_t output = 0; output < windows.outputs; ++output) {
    Pixel sum[kRows];
    for (Pixel& row_sum : sum) row_sum = Pixel{} + kHalf;
    const int32_t* from = wide + windows.firsts[output] * inner;
    for (int64_t tap = 0; tap < windows.taps; ++tap, from += inner) {
      const int32_t weight = windows.weights[output * windows.taps + tap];
      for (int row = 0; row < kRows; ++row) {
        Pixel pixel;
        std::memcpy(&pixel, from + row * wide_row, sizeof pixel);
        sum[row] += pixel * weight;
      }
    }
    for (int row = 0; row < kRows; ++row)
      std::memcpy(sums + row * sums_row + output * inner, &sum[row], sizeof(Pixel));
  }
}

INLINE void run(const uint8_t* from, int64_t count, int64_t length, int64_t inner,
                const Windows& windows, uint8_t* to) {
  const int64_t before = length * inner, after = windows.outputs * inner;
  if (inner > kLanes) {
    std::vector<int32_t> sums(inner);
    for (int64_t at = 0; at < count; ++at)
      of_rows(from + at * before, inner, windows, sums.data(), to + at * after);
    return;
  }
  std::vector<int32_t> wide(kRows * before + kLanes), sums(kRows * (after + kLanes));
  for (int64_t first = 0; first < count; first += kRows) {
    const int64_t rows = std::min<int64_t>(kRows, count - first);
    std::copy_n(from + first * before, rows * before, wide.data());
    of_pixels(wide.data(), before, inner, windows, sums.data(), after + kLanes);
    for (int64_t row = 0; row < rows; ++row)
      to_bytes(&sums[row * (after + kLanes)], after, to + (first + row) * after);
  }
}

#ifdef __x86_64__
template <class... Arguments>
__attribute__((target("avx2"), flatten)) void run_with_avx2(const Arguments&... arguments) {
  run(arguments...);
}
#endif

}  // namespace

void resample(const uint8_t* from, int64_t count, int64_t length, int64_t inner,
              const Windows& windows, uint8_t* to) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(from, count, length, inner, windows, to);
#endif
  run(from, count, length, inner, windows, to);
}

}  // namespace pylatent::image
