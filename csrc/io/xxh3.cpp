#include "io/xxh3.h"

#include "common/bytes.h"

namespace pylatent::io {
namespace {

constexpr char kSecret[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c"
    "\xde\xd4\x6d\xe9\x83\x90\x97\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f"
    "\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c"
    "\x3c\x28\x52\xbb\x91\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3"
    "\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d"
    "\x8a\x51\xe0\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64"
    "\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e"
    "\x2b\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce"
    "\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";
constexpr size_t kSecretBytes = sizeof kSecret - 1, kStripe = 64, kStripesPerBlock = 16;
constexpr uint64_t kSmall1 = 0x9e3779b1, kSmall2 = 0x85ebca77, kSmall3 = 0xc2b2ae3d;
constexpr uint64_t kPrime1 = 0x9e3779b185ebca87, kPrime2 = 0xc2b2ae3d27d4eb4f,
                   kPrime3 = 0x165667b19e3779f9, kPrime4 = 0x85ebca77c2b2ae63,
                   kPrime5 = 0x27d4eb2f165667c5;

uint64_t word(const void* bytes) { return little_endian<uint64_t>(bytes); }
uint64_t half_word(const void* bytes) { return little_endian<uint32_t>(bytes); }
uint64_t secret(size_t at) { return word(kSecret + at); }
uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

uint64_t fold(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product ^ product >> 64);
}

uint64_t avalanche(uint64_t value) {
  value = (value ^ value >> 37) * 0x165667919e3779f9;
  return value ^ value >> 32;
}

uint64_t up_to_16(const uint8_t* bytes, size_t size) {
  if (size > 8) {
    const uint64_t low = word(bytes) ^ secret(24) ^ secret(32);
    const uint64_t high = word(bytes + size - 8) ^ secret(40) ^ secret(48);
    return avalanche(size + __builtin_bswap64(low) + high + fold(low, high));
  }
  if (size > 3) {
    constexpr uint64_t kMultiplier = 0x9fb21c651e98df25;
    uint64_t value =
        (half_word(bytes) << 32 | half_word(bytes + size - 4)) ^ secret(8) ^ secret(16);
    value = (value ^ rotate(value, 49) ^ rotate(value, 24)) * kMultiplier;
    value = (value ^ ((value >> 35) + size)) * kMultiplier;
    return value ^ value >> 28;
  }
  uint64_t value = secret(56) ^ secret(64);
  if (size) {
    value = bytes[size - 1] | size << 8 | bytes[0] << 16 | uint64_t{bytes[size / 2]} << 24;
    value ^= half_word(kSecret) ^ half_word(kSecret + 4);
  }
  value = (value ^ value >> 33) * kPrime2;
  value = (value ^ value >> 29) * kPrime3;
  return value ^ value >> 32;
}

uint64_t up_to_240(const uint8_t* bytes, size_t size) {
  const auto mix = [bytes](size_t at, size_t key) {
    return fold(word(bytes + at) ^ secret(key), word(bytes + at + 8) ^ secret(key + 8));
  };
  uint64_t sum = size * kPrime1;
  if (size <= 128) {
    for (size_t at = 0; 2 * at < size; at += 16)
      sum += mix(at, 2 * at) + mix(size - 16 - at, 2 * at + 16);
    return avalanche(sum);
  }
  for (size_t at = 0; at < 128; at += 16) sum += mix(at, at);
  sum = avalanche(sum);
  for (size_t at = 128; at + 16 <= size; at += 16) sum += mix(at, at - 128 + 3);
  return avalanche(sum + mix(size - 16, 119));
}

uint64_t in_stripes(const uint8_t* bytes, size_t size) {
  uint64_t sums[8] = {kSmall3, kPrime1, kPrime2, kPrime3, kPrime4, kSmall2, kPrime5, kSmall1};
  const auto absorb = [&](const uint8_t* stripe, size_t key) {
    for (int lane = 0; lane < 8; ++lane) {
      const uint64_t keyed = word(stripe + 8 * lane) ^ secret(key + 8 * lane);
      sums[lane] += word(stripe + 8 * (lane ^ 1)) + (keyed & 0xffffffff) * (keyed >> 32);
    }
  };
  for (size_t stripe = 0; stripe < (size - 1) / kStripe; ++stripe) {
    absorb(bytes + stripe * kStripe, stripe % kStripesPerBlock * 8);
    if ((stripe + 1) % kStripesPerBlock) continue;
    for (int lane = 0; lane < 8; ++lane)
      sums[lane] =
          (sums[lane] ^ sums[lane] >> 47 ^ secret(kSecretBytes - kStripe + 8 * lane)) * kSmall1;
  }
  absorb(bytes + size - kStripe, kSecretBytes - kStripe - 7);
  uint64_t sum = size * kPrime1;
  for (int lane = 0; lane < 8; lane += 2)
    sum += fold(sums[lane] ^ secret(11 + 8 * lane), sums[lane + 1] ^ secret(19 + 8 * lane));
  return avalanche(sum);
}

}  // namespace

uint64_t xxh3(const uint8_t* bytes, size_t size) {
  if (size <= 16) return up_to_16(bytes, size);
  return size <= 240 ? up_to_240(bytes, size) : in_stripes(bytes, size);
}

}  // namespace pylatent::io
