// The CUDA library's entry point with a loop in place of the device, for testing its Python caller.
#include "cuda/dispatch.h"

extern "C" void preprocess(const pylatent::Job* job) {
  pylatent::cuda::dispatch(*job, [](auto body, const pylatent::cuda::Launch& launch) {
    for (uint64_t thread = 0; thread < launch.threads; ++thread) body(launch, thread);
  });
}
