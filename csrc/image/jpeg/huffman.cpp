#include "image/jpeg/huffman.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "common/vectors.h"

namespace pylatent::image {
namespace {

constexpr int kLast = 63;  // coefficient of a block
// Advances that end the fast loop: the end of a block, and a coefficient of too many bits for it.
constexpr uint8_t kEnd = 128, kSlow = 255;
constexpr int kMaxStepBits = 15;  // three steps after a refill leave enough for the next lookup
constexpr uint8_t kSixteenZeros = 0xf0, kFirstRestart = 0xd0;
// Enough for an MCU that starts at the end of the data, at up to 31 bits for each coefficient.
constexpr size_t kOverrun = HuffmanDecoder::kMaxBlocks * 64 * 4 + 32;

// From zigzag order to rows. Like libjpeg, it puts whatever runs past the end in the last place.
constexpr auto kPlaces = [] {
  std::array<uint8_t, 256> places{};
  size_t count = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal)
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) places[count++] = 8 * row + column;
    }
  while (count < places.size()) places[count++] = kLast;
  return places;
}();

// The signed number in the top `size` bits, which may be none.
PYLATENT_INLINE inline int16_t value_at(uint64_t bits, int size) {
  const int64_t number = bits >> 1 >> (63 - size), is_negative = ~int64_t(bits) >> 63;
  return number + (is_negative & (1 - (int64_t{1} << size)));
}

// The part of a step's last value that lies beyond the lookup.
constexpr auto kBeyondLookup = [] {
  std::array<uint16_t, kMaxStepBits + 1> masks{};
  for (int bits = kLookupBits; bits <= kMaxStepBits; ++bits)
    masks[bits] = (1 << (bits - kLookupBits)) - 1;
  return masks;
}();

uint8_t advance_of(uint8_t symbol) {
  return symbol & 15 || symbol == kSixteenZeros ? (symbol >> 4) + 1 : kEnd;
}

}  // namespace

void HuffmanTable::prepare(const uint8_t* counts, const uint8_t* symbols, bool is_ac) {
  const int total = std::accumulate(counts, counts + 16, 0);
  if (std::equal(counts, counts + 16, counts_) && std::equal(symbols, symbols + total, symbols_))
    return;
  std::copy_n(counts, 16, counts_), std::copy_n(symbols, total, symbols_);
  Code* filled = codes_;
  for (int length = 1, code = 0, index = 0; length <= 16; ++length, code *= 2) {
    offsets_[length] = index - code;
    for (int n = 0; n < counts[length - 1]; ++n, ++code, ++index)
      if (length <= kLookupBits)
        filled =
            std::fill_n(filled, 1 << (kLookupBits - length), Code{uint8_t(length), symbols[index]});
    limits_[length] = code << (16 - length);
  }
  std::fill(filled, std::end(codes_), Code{});
  if (is_ac) prepare_steps();
  has_skips_ = false;
}

// A step of one coefficient fills a run of entries, whose spare bits then show the second.
void HuffmanTable::prepare_steps() {
  constexpr int kEntries = 1 << kLookupBits;
  // Whether a coefficient's code and sign lie within the lookup, after that many bits.
  const auto is_known = [this](int index, int before) {
    const auto [length, symbol] = codes_[index];
    const int size = symbol & 15;
    return length && before + length + (size > 0) <= kLookupBits &&
           before + length + size <= kMaxStepBits;
  };
  for (int index = 0; index < kEntries;) {
    const auto [length, symbol] = codes_[index];
    const uint8_t bits = length + (symbol & 15);
    const int16_t value = value_at(uint64_t(index) << (64 - kLookupBits) << length, symbol & 15);
    const Step step = is_known(index, 0) ? Step{bits, bits, {advance_of(symbol), 0}, {value, value}}
                                         : Step{0, kLookupBits, {kSlow, 0}, {0, 0}};
    index =
        std::fill_n(steps + index, 1 << std::max(kLookupBits - step.first_bits, 0), step) - steps;
  }
  for (int index = 0; index < kEntries; ++index) {
    Step& step = steps[index];
    const int rest = (index << step.first_bits) % kEntries;
    if (step.advance[0] >= kEnd || !is_known(rest, step.first_bits)) continue;
    step.bits += steps[rest].first_bits;
    step.advance[1] = steps[rest].advance[0], step.value[1] = steps[rest].value[0];
  }
}

void HuffmanTable::prepare_skips() {
  constexpr int kMost = kLast - 16;  // so that only the end of a block can take a sum to kEnd
  if (std::exchange(has_skips_, true)) return;
  for (int index = 0; index < 1 << kLookupBits; ++index) {
    int bits = 0, advance = 0;
    while (bits < kLookupBits && advance <= kMost) {
      const auto [length, symbol] = codes_[(index << bits) % (1 << kLookupBits)];
      if (!length || bits + length > kLookupBits) break;
      bits += length + (symbol & 15), advance += advance_of(symbol);
    }
    skips[index] = {uint8_t(bits), bits ? uint8_t(advance) : kSlow};
  }
}

PYLATENT_INLINE inline HuffmanTable::Code HuffmanTable::code_at(uint64_t bits) const {
  if (const Code code = codes_[bits >> (64 - kLookupBits)]; __builtin_expect(code.length, 1))
    return code;
  const int32_t top = bits >> 48;
  for (int length = kLookupBits + 1; length <= 16; ++length)
    if (top < limits_[length])
      return {uint8_t(length), symbols_[(top >> (16 - length)) + offsets_[length]]};
  return {};
}

// The next bits of an interval, from the top down. After `refill`, 57 of them are valid.
struct HuffmanDecoder::Bits {
  const uint8_t* data;
  uint64_t position, next;

  PYLATENT_INLINE void refill() {
    next = __builtin_bswap64(little_endian<uint64_t>(data + position / 8)) << position % 8;
  }
  PYLATENT_INLINE void drop(unsigned count) { next <<= count, position += count; }
  PYLATENT_INLINE int16_t take(HuffmanTable::Code code) {
    const int16_t value = value_at(next << code.length, code.symbol & 15);
    drop(code.length + (code.symbol & 15));
    return value;
  }
};

template <bool Store>
PYLATENT_INLINE inline void HuffmanDecoder::decode_blocks(Coefficients* const* blocks) {
  Bits bits{interval_, uint64_t(position_), 0};
  bool is_valid = true, has_long_run = false;
  for (int number = 0; number < scan_.block_count; ++number) {
    const auto [dc, ac, component] = scan_.blocks[number];
    int16_t* const block = Store ? *blocks[number] : nullptr;
    bits.refill();
    const HuffmanTable::Code code = dc->code_at(bits.next);
    is_valid &= code.length != 0;
    predictions_[component] += bits.take(code);
    if (Store) block[0] = predictions_[component];

    size_t at = 0;
    if constexpr (!Store) {
      HuffmanTable::Skip skip;
      for (;; at += skip.advance, bits.drop(skip.bits)) {
        skip = ac->skips[bits.next >> (64 - kLookupBits)];
        bits.refill();
        if (at + skip.advance >= kLast) break;
      }
      if (at + skip.advance - kEnd < kLast) {  // or else single steps find where the block ends
        bits.drop(skip.bits);
        continue;
      }
    }

    HuffmanTable::Step step;
    // Returns whether the block goes on. If `at` is short of its end, `step` was not taken.
    const auto advance = [&](bool refill) PYLATENT_INLINE {
      step = ac->steps[bits.next >> (64 - kLookupBits)];
      if (refill) bits.refill();  // only now, so that the lookup does not wait for it
      const size_t first = at + step.advance[0];
      if (__builtin_expect(first >= kLast, 0)) return false;
      at = first + step.advance[1];
      const int16_t last =
          step.value[1] + (bits.next >> (64 - step.bits) & kBeyondLookup[step.bits]);
      bits.drop(step.bits);
      if (Store) block[kPlaces[first]] = step.value[0], block[kPlaces[at]] = last;
      return bool(__builtin_expect(at < kLast, 1));
    };
    do {
      while (advance(true) && advance(false) && advance(false)) {
      }
      if (at >= kLast) break;
      if (step.first_bits < kLookupBits) {
        at += step.advance[0];
        bits.drop(step.first_bits);
        if (Store) block[kPlaces[at]] = step.value[0];
        break;
      }
      bits.refill();
      const HuffmanTable::Code code = ac->code_at(bits.next);
      is_valid &= code.length != 0;
      at += advance_of(code.symbol);
      const int16_t value = bits.take(code);
      if (Store) block[kPlaces[at]] = value;
    } while (at < kLast);
    has_long_run |= at - (kLast + 1) < kEnd - (kLast + 1);
  }
  position_ = bits.position, has_long_run_ |= has_long_run;
  if (position_ > interval_bits_)
    status_ = Status::truncated;
  else if (!is_valid)
    status_ = Status::corrupt;
}

#ifdef __x86_64__
template <bool Store>
__attribute__((target("bmi2"))) void HuffmanDecoder::decode_blocks_with_bmi2(
    Coefficients* const* blocks) {
  decode_blocks<Store>(blocks);
}
#endif

void HuffmanDecoder::start(const Scan& scan) {
  scan_ = scan;
  interval_ = scratch_.reserve(scan.data.size() + kOverrun);
  next_mcu_ = restarts_ = 0;
  can_skip_ = has_unused_bytes_ = has_long_run_ = false;
  status_ = Status::done;
  start_interval();
}

void HuffmanDecoder::start_interval() {
  std::string_view& data = scan_.data;
  uint8_t* to = interval_;
  for (marker_ = 0; !marker_;) {
    const size_t stop = data.find('\xff'), code = data.find_first_not_of('\xff', stop);
    if (code == data.npos) {  // Pillow's path can tell whether more than the end marker is missing
      status_ = Status::for_pillow;
      return;
    }
    marker_ = data[code];
    const size_t length = stop + !marker_;
    std::memcpy(to, data.data(), length);
    to += length;
    data.remove_prefix(code + 1);
  }
  std::memset(to, 0, 16);
  interval_bits_ = 8 * (to - interval_), position_ = 0;
  interval_stop_ = scan_.restart_interval ? next_mcu_ + scan_.restart_interval : scan_.mcus;
  std::fill_n(predictions_, 4, 0);
}

// Cameras pad their data, so unused bytes alone are no damage. But zeros that stand in for lost
// data leave some too, and Pillow's path tells those two apart.
void HuffmanDecoder::end_interval() {
  if (interval_bits_ - position_ < 8) return;
  has_unused_bytes_ = true;
  constexpr char kZeros[32] = {};
  const size_t used = position_ / 8 + sizeof kZeros / 2;  // valid data may end in a few zeros
  if (memmem(interval_, used, kZeros, sizeof kZeros)) status_ = Status::for_pillow;
}

void HuffmanDecoder::decode(Coefficients* const* blocks) {
  if (status_ == Status::done && next_mcu_ == interval_stop_) {
    end_interval();
    if (marker_ != kFirstRestart + restarts_++ % 8) status_ = Status::truncated;
    if (status_ == Status::done) start_interval();
  }
  ++next_mcu_;
  if (status_ != Status::done) return;
  if (!blocks && !std::exchange(can_skip_, true))
    for (int number = 0; number < scan_.block_count; ++number)
      scan_.blocks[number].ac->prepare_skips();
#ifdef __x86_64__
  if (__builtin_cpu_supports("bmi2"))
    return blocks ? decode_blocks_with_bmi2<true>(blocks) : decode_blocks_with_bmi2<false>(blocks);
#endif
  blocks ? decode_blocks<true>(blocks) : decode_blocks<false>(blocks);
}

Status HuffmanDecoder::finish() {
  while (status_ == Status::done && next_mcu_ < scan_.mcus) decode(nullptr);
  if (status_ == Status::done) end_interval();
  // Some encoders write a run past a block's end. With unused bytes too, the decoder lost its
  // place.
  return status_ == Status::done && has_unused_bytes_ && has_long_run_ ? Status::corrupt : status_;
}

}  // namespace pylatent::image
