// Choosing among the builds of a float kernel.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace pylatent {

// By name, fastest first.
template <class Kernel>
using Kernels = std::vector<std::pair<std::string, const Kernel*>>;

// The builds that this CPU can run. Only those for the compiler's target need to be defined.
template <class Kernel, const Kernel& Avx512, const Kernel& Avx2, const Kernel& Neon>
Kernels<Kernel> usable_kernels() {
  Kernels<Kernel> found;
#ifdef PYLATENT_X86
  if (__builtin_cpu_supports("avx512f")) found.emplace_back("avx512", &Avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.emplace_back("avx2", &Avx2);
#endif
#ifdef PYLATENT_NEON
  found.emplace_back("neon", &Neon);
#endif
  return found;
}

}  // namespace pylatent
