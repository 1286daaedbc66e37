// Cutting a convolution into blocks that stay in the cache, and sharing those among threads.
#pragma once

#include <functional>

#include "conv/matrices.h"
#include "conv/operators.h"

namespace pylatent::conv {

// A block's rows are pixels or tiles, counted through all images.
struct Rows {
  int64_t first;
  int count;
};

struct Blocks {
  // They are of nearly equal size, in whole `unit`s of rows, and each thread gets equally many.
  // With `by_image`, no block has rows of two images, and the threads make no difference.
  Blocks(int images, int64_t image_rows, int most_rows, int unit, int threads, bool by_image);

  int64_t count() const { return runs * per_run; }
  Rows operator[](int64_t number) const;

  int64_t runs, run_rows, units, per_run;
  int unit, rows;  // `rows` of the largest
};

// The spans of a `Lookahead`. Those beyond its capacity are not fetched.
class Spans {
 public:
  void add(const void* start, int64_t bytes);
  Lookahead over(int64_t steps);

 private:
  Span spans_[256];
  int count_ = 0;
  int64_t bytes_ = 0;
};

struct Task {
  Rows rows, next;  // `next` is what the same thread does next, and may be empty
  Range columns;
  float* scratch;
  Moments* moments;  // null if they are not wanted
};

// The calling thread keeps it for its next call, and lends parts of it to the other threads.
float* scratch_memory(int64_t floats);

// Has `work` called for all blocks and columns, and then joins the moments.
void run_blocks(const Layer& layer, const Call& call, const Blocks& blocks, int64_t scratch_floats,
                const std::function<void(const Task&)>& work);

// Adds pixels that follow each other, a few at a time.
void add_pixels(const Kernel& kernel, const float* first, int64_t count, int channels,
                Range columns, Moments& moments);

// Gives an image's moments, as `find_moments` does, from those of its parts.
void join_moments(const Moments* parts, int64_t count, int channels, double* moments);

// Has work(first, last) called on ranges that cover [0, count).
void share(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& work);

// The two methods.
Buffer pack_direct(const Layer& layer, int threads);
void run_direct(const Layer& layer, const float* packed, const Call& call);
Buffer pack_winograd(const Layer& layer, int threads);
void run_winograd(const Layer& layer, const float* packed, const Call& call);

constexpr size_t kLeastHugeWeights = 256 << 10;

}  // namespace pylatent::conv
