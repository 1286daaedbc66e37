#include "common/digest.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/threads.h"

namespace pylatent {
namespace {

constexpr int kLanes = 64;  // enough chains to hide a multiplication's latency
constexpr int64_t kRound = kLanes * 4, kPiece = 128 << 10, kPiecesPerThread = 3;

struct Piece {
  const uint8_t* bytes;
  int64_t size;
};

// Each step is one-to-one both in the word and in the lane.
__attribute__((always_inline)) inline void absorb(uint32_t* lanes, const uint8_t* bytes) {
  for (int i = 0; i < kLanes; ++i) {
    uint32_t word;
    std::memcpy(&word, bytes + 4 * i, 4);
    word = (lanes[i] ^ word) * 0x9e3779b1;
    lanes[i] = word ^ word >> 15;
  }
}

__attribute__((always_inline)) inline uint64_t hash(Piece piece, uint32_t seed) {
  uint32_t lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = (seed * kLanes + i) * 0x85ebca6b;
  int64_t at = 0;
  for (; at + kRound <= piece.size; at += kRound) absorb(lanes, piece.bytes + at);
  uint8_t rest[2][kRound] = {};  // the second round mixes the last words further
  std::memcpy(rest[0], piece.bytes + at, piece.size - at);
  for (const uint8_t* round : rest) absorb(lanes, round);
  uint64_t sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += uint64_t{lanes[i]} << i % 32;
  return sum;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) uint64_t hash_avx2(Piece piece, uint32_t seed) {
  return hash(piece, seed);
}
#endif

uint64_t quickest_hash(Piece piece, uint32_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_avx2(piece, seed);
#endif
  return hash(piece, seed);
}

}  // namespace

uint64_t digest(const std::vector<std::pair<uintptr_t, int64_t>>& spans, int threads) {
  std::vector<Piece> pieces;
  int64_t total = 0;
  for (const auto& [address, size] : spans) {
    for (int64_t at = 0; at < size; at += kPiece)
      pieces.push_back(
          {reinterpret_cast<const uint8_t*>(address) + at, std::min(kPiece, size - at)});
    total += size;
  }
  const int parts =
      static_cast<int>(std::clamp<int64_t>(total / kPiece / kPiecesPerThread, 1, threads));
  std::atomic<uint64_t> sum{0};
  run_parts(parts, [&](int part) {
    uint64_t own = 0;
    for (size_t i = part; i < pieces.size(); i += parts)
      own += quickest_hash(pieces[i], static_cast<uint32_t>(i));
    sum += own;
  });
  return sum;
}

}  // namespace pylatent
