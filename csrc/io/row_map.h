// From a row of a store to its shard and its row there, by the index that docs/store.md describes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace pylatent::io {

// Zeroed values whose pages cost nothing until they are used, so any number is made at once.
template <class T>
class Zeroed {
 public:
  explicit Zeroed(int64_t count) : values_(static_cast<T*>(calloc(count + 1, sizeof(T))), free) {
    if (!values_) throw std::bad_alloc();
  }
  T& operator[](int64_t at) const { return values_.get()[at]; }

 private:
  std::unique_ptr<T, void (*)(void*)> values_;
};

struct Place {
  int64_t shard, row;
};

// A binary search of a million pieces takes longer than copying a row. But most pieces follow each
// other in their shard too, so a block of rows remembers the run of such pieces that it starts in.
// With 32 blocks for each shard, few rows are past that run. A damaged index gives any place.
class RowMap {
 public:
  RowMap(const int64_t* starts, const int64_t* shards, const int64_t* rows_in_shard, int64_t pieces,
         int64_t shard_count)
      : starts_(starts),
        shards_(shards),
        rows_in_shard_(rows_in_shard),
        pieces_(pieces),
        blocks_(32 * shard_count) {
    while (rows() >> shift_ > 32 * shard_count) ++shift_;
  }

  int64_t rows() const { return pieces_ ? std::max<int64_t>(starts_[pieces_], 0) : 0; }

  // `row` is from 0, and under `rows()`.
  Place find(int64_t row) {
    Block& block = blocks_[row >> shift_];
    if (!block.run_stop) block = block_from(row >> shift_ << shift_);
    if (row < block.run_stop) return {block.shard, int64_t(row + block.row_shift)};
    const int64_t piece = piece_of(row, block.first_piece, block.last_piece);
    return {shards_[piece], int64_t(row + row_shift(piece))};
  }

 private:
  struct Block {
    int64_t run_stop, shard;
    uint64_t row_shift;
    int64_t first_piece, last_piece;
  };

  uint64_t row_shift(int64_t piece) const {
    return uint64_t(rows_in_shard_[piece]) - uint64_t(starts_[piece]);
  }

  int64_t piece_of(int64_t row, int64_t first, int64_t last) const {
    return std::upper_bound(starts_ + first + 1, starts_ + last + 1, row) - starts_ - 1;
  }

  Block block_from(int64_t row) const {
    const int64_t first = piece_of(row, 0, pieces_ - 1);
    const int64_t last = piece_of(row + ((uint64_t{1} << shift_) - 1), first, pieces_ - 1);
    int64_t next = first + 1;
    while (next <= last && shards_[next] == shards_[first] && row_shift(next) == row_shift(first))
      ++next;
    return {starts_[next], shards_[first], row_shift(first), first, last};
  }

  const int64_t *starts_, *shards_, *rows_in_shard_;
  const int64_t pieces_;
  int shift_ = 0;
  Zeroed<Block> blocks_;
};

}  // namespace pylatent::io
