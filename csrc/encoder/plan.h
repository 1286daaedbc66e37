// What the driver (encoder.cpp) hands to the kernel of each instruction set.
//
// A layer takes three steps: its input's tiles go to Winograd's points, each point's values are
// multiplied by that point's matrix, and the products come back as tiles of output. A linear layer
// is the same with one tile and one point.
#pragma once

#include <cstdint>

namespace pylatent::encoder {

// Floats in a cache line. Values and products are held as [tile][line of channels][point][kLine],
// so that the transforms walk through memory in order.
constexpr int kLine = 16;

// Frames of activations, channels last. What a layer reads beyond its input is a border of zeros.
struct Maps {
  int64_t frame, row, pixel;  // strides, in floats
};

struct Plan {
  int tile;         // outputs along a tile's side; 1 for a linear layer
  int tiles;        // tiles along a frame's side
  int points;       // of a tile
  int line_stride;  // floats from a line of channels to the next
  int input_lines;  // at a point: each holds `depth` of the inputs
  int depth;        // kLine, but in the first layer the channels of two pixels
  int output_lines;
  Maps input, output;
  bool relu;
  const float* weights;  // [point][panel][input][column of the panel]
  const float* bias;
};

struct Kernel {
  int lanes, columns;  // of a vector, and of a panel of weights
  // Each takes a range of tiles, counted through all frames, or of panels, counted through all
  // points.
  void (*to_points)(const Plan&, const float* input, float* values, int first, int last);
  void (*multiply)(const Plan&, const float* values, float* products, int tiles, int first,
                   int last);
  void (*from_points)(const Plan&, const float* products, float* output, int first, int last);
  // Does nothing but multiply-adds, as fast as the core can. Returns how many.
  double (*fma_loop)(int64_t rounds);
};

extern const Kernel avx2_kernel, avx512_kernel, neon_kernel;

}  // namespace pylatent::encoder
