// The matrix product. A few rows stay in the first cache, and the weights pass them from the
// second.
//
// Every sum is taken in one order, whatever block it falls in, so an image's result depends on
// neither its batch nor the threads.
#pragma once

#include "common/vectors.h"
#include "conv/plan.h"

namespace pylatent::conv {
namespace {

PYLATENT_INLINE inline void fetch_ahead(Lookahead& ahead) {
  if (ahead.next == ahead.end) return;
  const char* start = static_cast<const char*>(ahead.next->start);
  const int64_t share = 64 * ahead.lines_per_step, left = ahead.next->bytes;
  for (int64_t at = 0; at < share && at < left; at += 64) __builtin_prefetch(start + at, 0, 2);
  *ahead.next = {start + share, left - share};
  if (left <= share) ++ahead.next;
}

// The next product's weights, of which each step of this one fetches a share.
struct Fetcher {
  const char* next;
  int64_t step;
};

// Adds the products of a segment, given where each row's terms end.
template <class V, int Rows>
PYLATENT_INLINE inline void add_segment(typename V::Floats* sums, const float* const* ends,
                                        int64_t length, const float*& weights, Fetcher& fetcher) {
  int64_t k = -length;
  const auto add = [&](int ahead) PYLATENT_INLINE {
    add_products<V, Rows, V::vectors, true>(
        sums, [&](int i) PYLATENT_INLINE { return ends[i][k + ahead]; },
        [&](int i) PYLATENT_INLINE { return weights + ahead * kColumns<V> + i * kLanes<V>; });
  };
#pragma GCC unroll 1
  for (; k % 4; ++k, weights += kColumns<V>) add(0);
#pragma GCC unroll 1
  for (; k; k += 4, weights += 4 * kColumns<V>) {
    __builtin_prefetch(fetcher.next += fetcher.step, 0, 2);
    unroll<4>(add);
  }
}

// `Rows` rows times each panel. If `Single`, the terms are one segment of whole lines.
template <class V, int Rows, bool Single>
__attribute__((noinline)) void multiply_rows(const Product& given, int row, Fetcher& kept,
                                             Lookahead& ahead) {
  constexpr int width = V::vectors;
  const Product product = given;
  const int64_t stride = product.out_stride;
  const float *weights = product.weights, *ends[Rows];
  const auto find_ends = [&](const Segment& segment) PYLATENT_INLINE {
    unroll<Rows>([&](auto i) PYLATENT_INLINE {
      ends[i] = product.values + product.offsets[row + i];
      advance(ends[i], segment.offset + segment.length);
    });
  };
  if (Single) find_ends(*product.segments);
  Fetcher fetcher = kept;
  for (int column = product.columns.first; column < product.columns.last; column += kColumns<V>) {
    // Calls step(sum, address) for the block's sums, and their places in `array`.
    typename V::Floats sums[Rows * width];
    const auto each = [&](auto* array, auto step) PYLATENT_INLINE {
      advance(array, row * stride + column);
      unroll<Rows>([&](auto i) PYLATENT_INLINE {
        unroll<width>([&](auto vector) PYLATENT_INLINE {
          constexpr int lane = vector * kLanes<V>;
          if (lane < kLine || column + lane < product.columns.last)
            step(sums[i * width + vector], array + lane, lane);
        });
        advance(array, stride);
      });
    };
    fetch_ahead(ahead);
    if (product.addend)
      each(product.addend, [](auto&, const float* at, int lane) PYLATENT_INLINE {
        if (lane % kLine == 0) __builtin_prefetch(at);
      });
    unroll<Rows * width>([&](auto i) PYLATENT_INLINE { sums[i] = typename V::Floats{}; });
    if constexpr (Single) {
      add_segment<V, Rows>(sums, ends, product.depth / kLine * int64_t{kLine}, weights, fetcher);
    } else {
      for (int number = 0; number < product.segment_count; ++number) {
        find_ends(product.segments[number]);
        add_segment<V, Rows>(sums, ends, product.segments[number].length, weights, fetcher);
      }
    }
    if (product.bias)
      each(product.out, [&](auto& sum, float*, int lane)
                            PYLATENT_INLINE { sum += load<V>(product.bias + column + lane); });
    if (product.addend)
      each(product.addend,
           [](auto& sum, const float* at, int) PYLATENT_INLINE { sum += load<V>(at); });
    if (product.relu)
      unroll<Rows * width>([&](auto i) PYLATENT_INLINE { sums[i] = V::relu(sums[i]); });
    each(product.out, [](auto& sum, float* at, int) PYLATENT_INLINE { store(at, sum); });
  }
  kept = fetcher;
}

template <class V>
void multiply(const Product& product, Lookahead& ahead) {
  const int blocks = (product.rows + V::rows - 1) / V::rows;
  Fetcher fetcher{reinterpret_cast<const char*>(product.next_weights),
                  (4 * kColumns<V> * int{sizeof(float)} + blocks - 1) / blocks};
  const bool is_single = product.segment_count == 1 && product.depth % kLine == 0;
  // Blocks of equal height, since the sums of a very low one would wait on each other.
  for (int block = 0, row = 0; block < blocks; ++block) {
    const int rows = (product.rows - row) / (blocks - block);
    unroll<V::rows>([&](auto i) {
      if (rows != i + 1) return;
      (is_single ? multiply_rows<V, i + 1, true> : multiply_rows<V, i + 1, false>)(product, row,
                                                                                   fetcher, ahead);
    });
    row += rows;
  }
}

}  // namespace
}  // namespace pylatent::conv
