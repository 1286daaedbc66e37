#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace pylatent {

// A hash of (address, bytes) spans, as quick as the cache can deliver them, to tell whether weights
// were edited. A change within one 32-bit word always changes it. Do not save it in a file.
uint64_t digest(const std::vector<std::pair<uintptr_t, int64_t>>& spans, int threads);

}  // namespace pylatent
