// Attention as two matrix products. A head's keys and values are laid out as weights, and a block
// of queries passes through both while its scores are in the cache.
#include <cmath>

#include "common/threads.h"
#include "conv/blocks.h"

namespace pylatent::conv {
namespace {

constexpr int kMostQueries = 48;

// One thread's share of an `Attention`.
class Head {
 public:
  Head(const Kernel& kernel, const Attention& call)
      : kernel_(kernel),
        call_(call),
        padded_(ceil_div(call.keys.tokens, kLine) * kLine),
        keys_(kernel, {{0, call.width}}, padded_),
        values_(kernel, {{0, call.keys.tokens}}, call.width) {}

  int64_t scratch_floats() const { return keys_.size() + values_.size() + kMostQueries * padded_; }

  void pack(int64_t number, float* scratch) const {
    const int tokens = call_.keys.tokens, width = kernel_.columns;
    const float *keys = start(call_.keys, number), *values = start(call_.values, number);
    const int64_t key_step = call_.keys.token_step;
    const float scale = call_.scale * M_LOG2E;  // the scores are then powers of two
    for (int column = 0; column < tokens; column += width) {
      const int count = std::min(width, tokens - column);
      keys_.lay_out(column, [&](int term, int64_t at) {
        const float* from = keys + column * key_step + term;
        for (int i = 0; i < count; ++i) scratch[at + i] = from[i * key_step] * scale;
        for (int i = count; i < width; ++i) scratch[at + i] = 0;
      });
    }
    for (int column = 0; column < call_.width; column += width)
      values_.lay_out(column, [&](int term, int64_t at) {
        for (int line = 0; line < width; line += kLine)  // a spare line repeats the last
          std::memcpy(scratch + keys_.size() + at + line,
                      values + term * call_.values.token_step +
                          std::min(column + line, call_.width - kLine),
                      kLine * sizeof(float));
      });
  }

  void attend(int64_t number, Rows rows, float* scratch) const {
    float* scores = scratch + keys_.size() + values_.size();
    const int64_t stride = int64_t{call_.heads} * call_.width;
    float* out = call_.out + (number / call_.heads * call_.queries.tokens + rows.first) * stride +
                 number % call_.heads * call_.width;
    const int64_t step = call_.queries.token_step;
    multiply(keys_, scratch, start(call_.queries, number) + rows.first * step, step, rows.count,
             padded_, scores, padded_);
    float sums[kMostQueries];
    for (int64_t row = 0; row < rows.count; ++row) {
      float* own = scores + row * padded_;
      std::fill(own + call_.keys.tokens, own + padded_, -INFINITY);
      sums[row] = kernel_.exponentiate(own, padded_);
    }
    multiply(values_, scratch + keys_.size(), scores, padded_, rows.count, call_.width, out,
             stride);
    for (int row = 0; row < rows.count; ++row, out += stride) {
      const float share = 1 / sums[row];
      for (int channel = 0; channel < call_.width; ++channel) out[channel] *= share;
    }
  }

 private:
  const float* start(const Heads& heads, int64_t number) const {
    return heads.first + number / call_.heads * heads.image_step +
           number % call_.heads * heads.head_step;
  }

  static void multiply(const Matrix& matrix, const float* weights, const float* values,
                       int64_t step, int rows, int columns, float* out, int64_t out_stride) {
    int64_t offsets[kMostQueries];
    for (int row = 0; row < rows; ++row) offsets[row] = row * step;
    Product product{};
    product.values = values, product.offsets = offsets, product.rows = rows;
    product.weights = product.next_weights = weights, product.columns = {0, columns};
    product.out = out, product.out_stride = out_stride;
    Lookahead none{};
    matrix.multiply(product, none);
  }

  const Kernel& kernel_;
  const Attention& call_;
  const int64_t padded_;  // the keys, in whole lines
  const Matrix keys_, values_;
};

}  // namespace

void attend(const Kernel& kernel, const Attention& call, int threads) {
  const Head head(kernel, call);
  const Blocks blocks(1, call.queries.tokens, kMostQueries, kernel.rows, 1, false);
  const int64_t each = blocks.count(), tasks = each * call.images * call.heads;
  const int parts = std::min<int64_t>(threads, tasks);
  float* scratch = scratch_memory(parts * head.scratch_floats());
  run_parts(parts, [&](int part) {
    float* own = scratch + part * head.scratch_floats();
    const int64_t first = tasks * part / parts, last = tasks * (part + 1) / parts;
    for (int64_t task = first; task < last; ++task) {
      if (task == first || task % each == 0) head.pack(task / each, own);
      head.attend(task / each, blocks[task % each], own);
    }
  });
}

}  // namespace pylatent::conv
