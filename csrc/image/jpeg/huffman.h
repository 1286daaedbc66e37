// The Huffman decoder for a JPEG of one sequential scan, which takes the place of libjpeg's.
//
// That stage is most of the time of decoding a photo. This one is faster because it has the whole
// file, so it removes the stuffed bytes in advance, and takes up to two coefficients in one step.
// It also knows to the bit where the data ends, which shows damage.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/bytes.h"
#include "image/jpeg/status.h"

namespace pylatent::image {

constexpr int kLookupBits = 11;

// A table of a DHT segment, and the lookup tables made from it.
class HuffmanTable {
 public:
  // What the next kLookupBits stand for. `advance` moves through a block's zigzag order. Where
  // there is no second coefficient, it repeats the first. The low bits of the last value may lie
  // beyond the lookup, and are then still to be added.
  struct Step {
    uint8_t bits, first_bits, advance[2];
    int16_t value[2];
  };
  // The same for a block that is skipped: all the coefficients whose codes lie within the bits.
  struct Skip {
    uint8_t bits, advance;
  };
  struct Code {
    uint8_t length, symbol;  // a length of 0 stands for no valid code
  };

  // Takes the number of codes of each length from 1 to 16, which libjpeg has checked, and their
  // symbols. It does nothing if they are those of the last call.
  void prepare(const uint8_t* counts, const uint8_t* symbols, bool is_ac);
  void prepare_skips();  // likewise
  Code code_at(uint64_t bits) const;

  // For AC tables only.
  Step steps[1 << kLookupBits];
  Skip skips[1 << kLookupBits];

 private:
  void prepare_steps();

  uint8_t counts_[16] = {255}, symbols_[256];
  bool has_skips_;
  Code codes_[1 << kLookupBits];
  // For each length: the end of its codes, moved to the top of 16 bits, and its symbols' offset.
  int32_t limits_[17], offsets_[17];
};

class HuffmanDecoder {
 public:
  static constexpr int kMaxBlocks = 10;
  using Coefficients = int16_t[64];

  // One block of a minimum coded unit (MCU).
  struct Block {
    HuffmanTable *dc, *ac;
    int component;
  };
  struct Scan {
    std::string_view data;  // from its first coded byte to the end of the file
    int64_t mcus, restart_interval;
    int block_count;
    Block blocks[kMaxBlocks];
  };

  void start(const Scan& scan);
  // Decodes the next MCU into blocks that are zero, or skips it if `blocks` is null.
  void decode(Coefficients* const* blocks);
  // Skips the remaining MCUs, and judges how the data ended.
  Status finish();

  int64_t next_mcu() const { return next_mcu_; }
  Status status() const { return status_; }  // once it is not `done`, nothing more is decoded

  HuffmanTable dc_tables[4], ac_tables[4];

 private:
  struct Bits;

  template <bool Store>
  void decode_blocks(Coefficients* const* blocks);
  template <bool Store>
  void decode_blocks_with_bmi2(Coefficients* const* blocks);
  void start_interval();
  void end_interval();

  Scan scan_;
  Scratch scratch_;
  uint8_t* interval_;                 // the coded data up to the next marker, without stuffed bytes
  int64_t interval_bits_, position_;  // in bits
  int64_t next_mcu_, interval_stop_, restarts_;
  uint8_t marker_;  // that ends the interval
  uint16_t predictions_[4];
  bool can_skip_, has_unused_bytes_, has_long_run_;
  Status status_;
};

}  // namespace pylatent::image
