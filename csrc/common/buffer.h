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
// Under `least_huge` floats it is not worth a whole page.
inline Buffer zeros(size_t count, [[maybe_unused]] size_t least_huge = 0) {
#ifdef __SANITIZE_ADDRESS__
  const size_t page = 64;  // no slack for a stray access to hide in
#else
  const size_t page = count < least_huge ? 64 : 2 << 20;
#endif
  void* memory;
  const size_t bytes = (count * sizeof(float) + page - 1) / page * page;
  if (posix_memalign(&memory, page, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (page > 64) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return Buffer(static_cast<float*>(std::memset(memory, 0, count * sizeof(float))), std::free);
}

}  // namespace pylatent
