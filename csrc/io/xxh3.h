#pragma once

#include <cstddef>
#include <cstdint>

namespace pylatent::io {

// XXH3-64 with seed 0, the hash that stores hold. It is written out from the specification because
// Python's xxhash has no C interface, and building must need no library.
uint64_t xxh3(const uint8_t* bytes, size_t size);

}  // namespace pylatent::io
