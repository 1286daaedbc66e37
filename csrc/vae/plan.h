// What the driver (encoder.cpp) hands to the kernel of each instruction set.
//
// A layer takes three steps: its input's tiles go to Winograd's points, each point's values are
// multiplied by that point's matrix, and the products come back as tiles of output. A linear layer
// is the same with one tile and one point.
#pragma once

#include <cstdint>

#include "common/range.h"

namespace pylatent::vae {

constexpr int kLargestBlock = 48;    // tiles
constexpr int kLongestRow = 64 * 3;  // bytes

// A frame whose rows are dense, and the formula of `preprocess` for each byte of a row.
struct Pixels {
  const uint8_t* bytes;
  int64_t row;  // the stride
  int size, channels, padding;
  const float *offsets, *gains;
};

// Frames of activations, channels last. What a layer reads beyond its input is a border of zeros.
struct Maps {
  int64_t frame, row, pixel;  // strides, in floats
};

// Values or products at the points. A slot holds a line of one tile's channels, and the slots of
// a block's tiles adjoin, so that a matrix product finds them at fixed offsets.
struct Slots {
  int lines;
  int64_t line, point;  // strides, in floats
};

struct Plan {
  int tile;    // outputs along a tile's side; 1 for a linear layer
  int tiles;   // tiles along a frame's side
  int points;  // of a tile
  int depth;   // values in a slot: kLine, but in the first layer the channels of two pixels
  Maps input, output;
  Slots values, products;
  bool relu;
  const float* weights;  // [point][panel][input][column of the panel]
  const float* bias;
  const float* taps;  // if the tile is 2: a quarter of each weight, as [vector][input][tap][lane]
};

// `tiles` counts through all frames of the maps, and `lines` are those of whole panels.
// A strip is a row of tiles.
struct Kernel {
  int lanes, columns;  // of a vector, and of a panel of weights
  void (*pixels_to_points)(const Plan&, const Pixels&, int strip, float* values);
  void (*to_points)(const Plan&, const float* input, Range tiles, float* values);
  void (*multiply)(const Plan&, const float* values, int tiles, Range lines, float* products);
  void (*from_points)(const Plan&, const float* products, Range tiles, Range lines, float* output);
  // Does nothing but multiply-adds, as fast as the core can. Returns how many.
  double (*fma_loop)(int64_t rounds);
};

extern const Kernel avx2_kernel, avx512_kernel, neon_kernel;

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace {

constexpr int slot_size(int depth, int lanes) { return (depth + lanes - 1) / lanes * lanes; }

}  // namespace
}  // namespace pylatent::vae
