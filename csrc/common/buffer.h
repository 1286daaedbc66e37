// Aligned, zeroed memory for weights and activations.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace pylatent {

using Buffer = std::unique_ptr<float[], decltype(&std::free)>;

// In huge pages where there are any: the weights alone overflow the TLB's reach in small ones.
inline Buffer zeros(size_t count) {
#ifdef __SANITIZE_ADDRESS__
  constexpr size_t kHugePage = 64;  // no slack for a stray access to hide in
#else
  constexpr size_t kHugePage = 2 << 20;
#endif
  void* memory;
  const size_t bytes = (count * sizeof(float) + kHugePage - 1) / kHugePage * kHugePage;
  if (posix_memalign(&memory, kHugePage, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return Buffer(static_cast<float*>(std::memset(memory, 0, count * sizeof(float))), std::free);
}

}  // namespace pylatent
