// The operators of large networks. They keep nothing between calls, so threads may share them.
#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "common/buffer.h"
#include "common/instruction_sets.h"
#include "conv/plan.h"

namespace pylatent::conv {

Kernels<Kernel> kernels();

// Dense and channels last. One of the two addresses is null.
struct Images {
  const float* floats;
  const uint8_t* bytes;
  int count, height, width, channels;
};

using Sides = std::array<int, 2>;  // down, and across

// Where a filter or a pool looks.
struct Window {
  Sides size, stride, dilation, padding;  // the padding above and to the left
};

// The `Scaling` of each image, as [image][mean, gain or bias][channel]. Bytes must have one.
struct Scalings {
  const float* values;  // null for none
  int64_t image_stride;
  Activation activation;

  Scaling of(int image, int channels) const {
    const float* own = values + image * image_stride;
    return {own, own + channels, own + 2 * channels, activation};
  }
};

// out = relu(convolution(scaled input) + bias + shortcut). Padding is zero after the scaling.
struct Call {
  Images input;
  Scalings scalings;
  Sides out_size;
  float* out;
  const float* shortcut;  // null for none. It may be `out`
  bool relu;
  double* moments;  // if not null, gets those of `out`, as `find_moments` gives them
  int threads;
};

struct Layer {
  const Kernel& kernel;
  int inputs, outputs;  // `outputs` is whole lines
  Window window;
  const float *weights, *bias;  // [output][down][across][input]
};

class Convolution {
 public:
  // The layer's arrays must outlive it. They are laid out for a method when that is first used.
  explicit Convolution(const Layer& layer) : layer_(layer) {}

  void operator()(const Call& call) const;
  // The choice depends on the size alone, so that an image's bits do not depend on its batch.
  bool uses_winograd(Sides out_size) const;

 private:
  struct Packed {
    std::once_flag once;
    std::optional<Buffer> weights;
  };
  const Layer layer_;
  mutable Packed direct_, winograd_;
};

// The others take floats whose channels are whole lines.

// Gives each channel's mean and variance, as [image][mean or variance][channel].
void find_moments(const Kernel&, const Images&, double* moments, int threads);

// Gives the `Scalings` of a GroupNorm. It takes any number of channels.
void group_scalings(const double* moments, int images, int channels, int groups, double epsilon,
                    const float* weight, const float* bias, float* scalings);

void apply_scalings(const Kernel&, const Images&, const Scalings&, float* out, int threads);

// Every window must hold a pixel of the image.
void max_pool(const Kernel&, const Images&, const Window&, Sides out_size, float* out, int threads);

void gelu(const Kernel&, const float* values, int64_t count, float* out, int threads);

// The vectors of each image, head and token. Steps are in floats.
struct Heads {
  const float* first;
  int tokens;
  int64_t image_step, head_step, token_step;
};

// out = softmax(queries x keys' * scale) x values, as [image][query][head][channel].
struct Attention {
  Heads queries, keys, values;
  int images, heads, width;
  double scale;
  float* out;
};

void attend(const Kernel&, const Attention&, int threads);

}  // namespace pylatent::conv
