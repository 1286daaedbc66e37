// A reusable block of bytes, and reading numbers from bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>

namespace pylatent {

// Unlike a vector, it neither clears new memory nor keeps the old content when it grows.
class Scratch {
 public:
  uint8_t* reserve(size_t size) {
    if (size > capacity_) {
      capacity_ = 0;
      bytes_.reset();
      bytes_.reset(new uint8_t[size]);
      capacity_ = size;
    }
    return bytes_.get();
  }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
  size_t capacity_ = 0;
};

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

template <class T>
inline T little_endian(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace pylatent
