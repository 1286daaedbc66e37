// Matrices of weights: their layout, and the order in which a product walks through them.
//
// A matrix is cut into slices of its terms, and each slice into panels of columns. A product takes
// a few panels of a slice at a time, which stay in the second cache while all rows pass.
#pragma once

#include <algorithm>
#include <vector>

#include "conv/plan.h"

namespace pylatent::conv {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Matrix {
 public:
  // Each sum's terms are `runs`, one after another.
  Matrix(const Kernel& kernel, const std::vector<Segment>& runs, int outputs)
      : kernel_(kernel), columns_(ceil_div(outputs, kernel.columns) * kernel.columns) {
    for (const auto& [offset, length] : runs) {
      for (int done = 0, left = ceil_div(length, kMostDepth); left; --left) {
        const int part = (length - done) / left;
        if (slices_.empty() || slices_.back().depth + part > kMostDepth)
          slices_.push_back({int(segments_.size()), 0, depth_, 0});
        segments_.push_back({offset + done, part});
        ++slices_.back().segments, slices_.back().depth += part;
        done += part, depth_ += part;
      }
    }
  }

  int64_t size() const { return int64_t{depth_} * columns_; }

  // How many blocks of sums a product has.
  int64_t steps(int rows, Range columns) const {
    return slices_.size() * ceil_div(rows, kernel_.rows) *
           ceil_div(columns.last - columns.first, kernel_.columns);
  }

  // Calls write(term, offset) for each row of the panel that starts at `column`.
  template <class Write>
  void lay_out(int column, Write write) const {
    for (const Slice& slice : slices_)
      for (int term = 0; term < slice.depth; ++term)
        write(slice.first_term + term, start(slice, column) + term * kernel_.columns);
  }

  // Here `weights` and `next_weights` are whole matrices, and the segments are this one's.
  void multiply(const Product& whole, Lookahead& ahead) const {
    const auto [first, last] = whole.columns;
    for (const Slice& slice : slices_) {
      const bool is_first = &slice == &slices_.front(), is_last = &slice == &slices_.back();
      Product part = whole;
      part.segments = &segments_[slice.first_segment];
      part.segment_count = slice.segments, part.depth = slice.depth;
      if (!is_first) part.bias = nullptr, part.addend = whole.out;
      part.relu &= is_last;
      const int step =
          std::max(kCachedWeights / slice.depth / kernel_.columns, 1) * kernel_.columns;
      for (int column = first; column < last; column += step) {
        part.columns = {column, std::min(column + step, last)};
        part.weights = whole.weights + start(slice, column);
        part.next_weights = column + step < last ? whole.weights + start(slice, column + step)
                            : is_last            ? whole.next_weights + start(slices_[0], first)
                                                 : whole.weights + start((&slice)[1], first);
        kernel_.multiply(part, ahead);
      }
    }
  }

 private:
  // In floats. Shorter sums also round less.
  static constexpr int kMostDepth = 512, kCachedWeights = 32 << 10;

  struct Slice {
    int first_segment, segments, first_term, depth;
  };

  int64_t start(const Slice& slice, int column) const {
    return int64_t{slice.first_term} * columns_ + int64_t{column} * slice.depth;
  }

  const Kernel& kernel_;
  const int columns_;
  int depth_ = 0;
  std::vector<Segment> segments_;
  std::vector<Slice> slices_;
};

}  // namespace pylatent::conv
