// The CUDA library's entry point with a loop in place of the device, for testing its Python caller.
#include "preprocess/cuda/dispatch.h"

extern "C" void preprocess(const pylatent::Call* call) {
  pylatent::cuda::dispatch(*call, [](auto body, const pylatent::cuda::Launch& launch) {
    for (uint64_t thread = 0; thread < launch.threads; ++thread) body(launch, thread);
  });
}
