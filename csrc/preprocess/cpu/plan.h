// What the driver (preprocess.cpp) hands to the kernel of each instruction set.
#pragma once

#include "preprocess/call.h"

namespace pylatent::cpu {

struct Plan {
  Call call;
  // (3, constants_length): offset, gain and the normalised fill. One entry per channel, or for
  // channels_last one for each element of a row, so that a vector loads its constants directly.
  const float* constants;
  int64_t constants_length;
  bool stream;
  uintptr_t prefetch;  // how many bytes ahead of a store to ask for its cache line; 0 for never
};

constexpr int64_t kCacheLine = 64;
// Staged rows stay in L1.
constexpr int64_t kStagingBytes = 4096;
// Room past a staged row, for the unused bytes of its last vector.
constexpr int64_t kStagingSlack = 64;

// Converts rows [first, last) of the batch's count * height. `staging` has room for kStagingBytes
// or one row of pixels, whichever is more, and the slack.
using Kernel = void(const Plan& plan, int64_t first, int64_t last, uint8_t* staging);

Kernel portable_kernel, avx2_kernel, avx512_kernel, neon_kernel;

}  // namespace pylatent::cpu
