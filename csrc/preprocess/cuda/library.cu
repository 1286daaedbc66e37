// The C library that pylatent/kernels/backends/cuda.py loads. Functions return null, or an error.
#include <cuda_runtime.h>

#include <climits>

#include "preprocess/cuda/dispatch.h"

namespace pylatent::cuda {
namespace {

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) kernel(const Launch launch) {
  Body{}(launch, uint64_t{blockIdx.x} * kBlockThreads + threadIdx.x);
}

const char* explained(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

#define PYLATENT_EXPORT extern "C" __attribute__((visibility("default")))

// Both as 1000 * major + 10 * minor. With no driver, its version is 0.
PYLATENT_EXPORT int built_version() { return CUDART_VERSION; }
PYLATENT_EXPORT int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

// Loads a kernel, which fails if this build has no code that the device can run.
PYLATENT_EXPORT const char* check_device(int device) {
  cudaFuncAttributes attributes;
  if (const char* problem = explained(cudaSetDevice(device))) return problem;
  return explained(cudaFuncGetAttributes(&attributes, kernel<ByPlanes<float, 4, 3>>));
}

PYLATENT_EXPORT const char* preprocess(const Call* call, int device, cudaStream_t stream) {
  cudaError_t status = cudaSetDevice(device);
  dispatch(*call, [&](auto body, Launch launch) {
    if (blocks_for(launch) > INT_MAX) status = cudaErrorInvalidConfiguration;
    if (status != cudaSuccess) return;
    void* arguments[] = {&launch};
    status =
        cudaLaunchKernel(kernel<decltype(body)>, dim3(static_cast<unsigned>(blocks_for(launch))),
                         dim3(kBlockThreads), arguments, 0, stream);
  });
  return explained(status);
}

}  // namespace pylatent::cuda
