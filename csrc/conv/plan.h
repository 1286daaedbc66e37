// What the driver (operators.cpp) hands to the kernel of each instruction set.
//
// Images are dense and channels last. Every convolution ends in matrix products: either of its
// pixels themselves, or of its tiles' values at each of Winograd's points.
#pragma once

#include <cstdint>

#include "common/range.h"

namespace pylatent::conv {

constexpr int kTile = 4;  // outputs along a side. Tiles of 6 would break the error bound

enum class Activation { none, relu, silu };

// What is done to values as they are read: activation((x - mean) * gain + bias).
struct Scaling {
  const float *mean, *gain, *bias;
  Activation activation;
};

// A run of the terms of a sum, which adjoin in memory.
struct Segment {
  int64_t offset;
  int length;
};

struct Span {
  const void* start;
  int64_t bytes;
};

// The memory that the next block will use. It is fetched a few lines at a time during this block's
// products, which leave the bus idle.
struct Lookahead {
  Span *next, *end;
  int lines_per_step;
};

// out[row] = values[row] x weights + bias + addend[row], for some panels of columns.
struct Product {
  const float* values;
  const int64_t* offsets;  // of each row in `values`
  int rows;
  const Segment* segments;
  int segment_count, depth;   // `depth` is the sum of their lengths
  const float* weights;       // [panel][term][column of the panel], from the first of `columns`
  const float* next_weights;  // those of the next product
  Range columns;              // whole lines
  float* out;
  int64_t out_stride;
  const float *bias, *addend;  // either may be null. `addend` has the stride of `out`
  bool relu;
};

// A row of a tile's outputs. For pixels beyond the image's edge, `out` is a place to discard them.
struct TileRow {
  float* out[kTile];
  const float* addend[kTile];
  const float* bias;
  bool relu;
};

// Each channel's mean over `count` pixels, and its sum of squared deviations from that.
struct Moments {
  float *mean, *squares;
  int count;
};

struct Kernel {
  int rows, columns;  // of the block of sums that fills the registers
  void (*multiply)(const Product&, Lookahead&);
  // These three transform a line of a tile, for the convolution's stride. Steps are in floats.
  void (*to_points)(int stride, const float* const* from, float* to, int64_t to_step, int channels);
  void (*from_points)(int stride, const float* from, int64_t from_step, float* to, int64_t to_step,
                      Range channels);
  void (*finish_row)(int stride, const float* from, int64_t from_step, const TileRow&,
                     Range channels);
  void (*scale_floats)(const float* from, const Scaling&, int64_t count, float* to);
  void (*scale_bytes)(const uint8_t* from, const Scaling&, int64_t count, float* to);
  void (*add_moments)(const float* const* pixels, int count, Range channels, Moments&);
  void (*maximum)(const float* const* pixels, int count, int channels, float* to);
  // These two take whole lines. The second makes each score 2^(score - greatest), and adds them up.
  void (*gelu)(const float* from, int64_t count, float* to);
  float (*exponentiate)(float* scores, int count);
};

extern const Kernel avx2_kernel, avx512_kernel, neon_kernel;

}  // namespace pylatent::conv
