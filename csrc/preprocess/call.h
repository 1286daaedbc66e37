// The arguments of one call of `preprocess`, as every backend receives it.
#pragma once

#include <cstdint>

namespace pylatent {

#ifdef __CUDACC__
#define PYLATENT_ANYWHERE __host__ __device__ __forceinline__
#else
#define PYLATENT_ANYWHERE inline
#endif

enum class DType { float32, float16, bfloat16 };

// out[n, c, y, x] = (v - offset[c]) * gain[c], where v is fill[c] inside the image's box or off
// its edge, and otherwise images[n, y + dy, (flip ? width - 1 - x : x) + dx, c].
struct Call {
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

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace {

// Long enough to hide a row's set-up, short enough for its constants to stay in L1.
constexpr int64_t kJoinedRowLength = 512;

PYLATENT_ANYWHERE int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

inline int64_t element_bytes(const Call& call) { return call.dtype == DType::float32 ? 4 : 2; }
inline int64_t row_length(const Call& call) {
  return call.width * (call.channels_last ? call.channels : 1);
}

// The same work, which must not be empty, in the shape that runs fastest.
inline Call simplified(Call call) {
  if (call.channels == 1) call.channels_last = false;
  // Without augmentation, adjoining rows can be joined. That also aligns widths such as 28 and 84.
  if (!call.boxes && !call.shifts && !call.flips &&
      call.row_stride == call.width * call.pixel_stride) {
    while (call.height % 2 == 0 && row_length(call) < kJoinedRowLength) {
      call.height /= 2;
      call.width *= 2;
      call.row_stride *= 2;
    }
  }
  return call;
}

}  // namespace
}  // namespace pylatent
