// Resampling of byte images along one axis, in the fixed-point arithmetic that Pillow uses.
#pragma once

#include <cstdint>

namespace pylatent::image {

// Output i is the sum over t < taps of weights[i * taps + t] * input[firsts[i] + t], where a weight
// of 1 is 1 << 22. Every window lies inside the input.
struct Windows {
  const int32_t* firsts;
  const int32_t* weights;
  int64_t outputs, taps;
};

// From dense (count, length, inner) to (count, outputs, inner).
void resample(const uint8_t* from, int64_t count, int64_t length, int64_t inner,
              const Windows& windows, uint8_t* to);

}  // namespace pylatent::image
