// One call of the fused operation, as every backend receives it.
#pragma once

#include <cstdint>

namespace pylatent {

enum class DType { float32, float16, bfloat16 };

// out[n, c, y, x] = (v - offset[c]) * gain[c], where v is fill[c] inside the image's box or off
// its edge, and otherwise images[n, y + dy, (flip ? width - 1 - x : x) + dx, c].
struct Job {
  const uint8_t* images;
  int64_t count, height, width, channels;
  int64_t image_stride, row_stride, pixel_stride, channel_stride;  // bytes, of any sign
  const float* constants;  // (3, channels): offset, gain, fill
  const int64_t* boxes;    // (count, 4): top, left, bottom, right; or null
  const int64_t* shifts;   // (count, 2): dy, dx; or null
  const uint8_t* flips;    // (count); or null
  void* out;               // dense: NCHW, or NHWC if channels_last
  DType dtype;
  bool channels_last;
};

}  // namespace pylatent
