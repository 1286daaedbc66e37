#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "common/instruction_sets.h"
#include "vae/network.h"

namespace pylatent::vae {

// The instruction sets that this build has and this CPU runs, fastest first. There may be none.
Kernels<Kernel> kernels();

// Frames of the network's size, as in preprocess/call.h.
struct Frames {
  const uint8_t* images;
  int64_t count;
  std::array<int64_t, 4> strides;
  const float* constants;
};

// Holds its own copy of the weights. Threads may share it.
class Encoder {
 public:
  Encoder(const Architecture& architecture, const Kernel& kernel) : network(architecture, kernel) {}

  // Writes the two halves of the last layer's outputs apart, as (2, count, outputs / 2).
  void encode(const Frames& batch, float* out, int threads);

  const Network network;

 private:
  std::mutex mutex_;
  std::vector<Buffer> idle_;  // scratch memory, with its borders still zero
};

}  // namespace pylatent::vae
