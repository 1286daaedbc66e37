// A network, laid out for one kernel.
#pragma once

#include <vector>

#include "common/buffer.h"
#include "vae/plan.h"

namespace pylatent::vae {

// As torch holds it. A linear layer that follows a convolution takes its inputs channels last.
struct Layer {
  const float* weight;  // (outputs, inputs, 4, 4), or (outputs, inputs) if linear
  const float* bias;
  int outputs;
};

// Square frames go through 4x4 convolutions of stride 2, then linear layers. All but the last layer
// have a ReLU, and a multiple of 32 outputs.
struct Architecture {
  int size, channels, padding;
  std::vector<Layer> convolutions, linears;
};

// A layer, and its share of a thread's scratch memory. Offsets in that memory count floats.
struct Stage {
  Plan plan;
  int group;       // frames that it takes at a time
  int block;       // tiles that it takes through its three steps at a time
  int64_t input;   // where its input begins, with the border
  int64_t inside;  // from there to the first pixel
};

struct Network {
  Network(const Architecture& architecture, const Kernel& kernel);

  const Kernel& kernel;
  int size, channels, padding, outputs;
  std::vector<Stage> stages;  // and one past the last layer, whose input is the result
  int64_t values, products, scratch_size;
  int64_t multiplications = 0;  // per frame, in the matrix products
  Buffer weights{nullptr, std::free};
};

}  // namespace pylatent::vae
