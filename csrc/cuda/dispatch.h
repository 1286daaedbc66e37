// From a job to launches. The caller says how to run one: on the device, or in a loop on the host.
#pragma once

#include "cuda/body.h"

namespace pylatent::cuda {
namespace {

constexpr int kBlockThreads = 256;

inline uint64_t blocks_for(const Launch& launch) {
  return (launch.threads + kBlockThreads - 1) / kBlockThreads;
}

template <class Out, int C, class Run>
void dispatch_channels(const Job& job, int64_t first_channel, Run& run) {
  Launch launch{};
  launch.job = job;
  launch.job.images += first_channel * job.channel_stride;
  launch.job.out =
      static_cast<Out*>(job.out) + first_channel * (job.channels_last ? 1 : job.height * job.width);
  for (int c = 0; c < C; ++c) {
    launch.offset[c] = job.constants[first_channel + c];
    launch.gain[c] = job.constants[job.channels + first_channel + c];
    launch.fill[c] = job.constants[2 * job.channels + first_channel + c];
  }
  const auto start = [&](auto body, int64_t threads_per_row) {
    launch.threads_per_row = threads_per_row;
    launch.threads = job.count * job.height * threads_per_row;
    run(body, launch);
  };

  constexpr int lanes = kStoreBytes / sizeof(Out);
  if (row_length(job) % lanes == 0 && reinterpret_cast<uintptr_t>(job.out) % kStoreBytes == 0) {
    if (!job.channels_last) return start(ByPlanes<Out, lanes, C>{}, row_length(job) / lanes);
    if constexpr (C > 1) {
      if (job.channels == C) return start(ByElements<Out, lanes, C>{}, row_length(job) / lanes);
    }
  }
  start(ByPlanes<Out, 1, C>{}, job.width);
}

template <class Out, class Run>
void dispatch_type(const Job& job, Run& run) {
  for (int64_t first = 0; first < job.channels; first += kChannelsPerLaunch) {
    const int64_t left = job.channels - first;
    if (left == 1) dispatch_channels<Out, 1>(job, first, run);
    if (left == 2) dispatch_channels<Out, 2>(job, first, run);
    if (left == 3) dispatch_channels<Out, 3>(job, first, run);
    if (left >= 4) dispatch_channels<Out, 4>(job, first, run);
  }
}

// run(body, launch) must call body(launch, thread) for every thread of blocks_for(launch) blocks.
template <class Run>
void dispatch(const Job& request, Run run) {
  if (request.count * request.height * request.width == 0) return;
  const Job job = simplified(request);
  if (job.dtype == DType::float32) dispatch_type<float>(job, run);
  if (job.dtype == DType::float16) dispatch_type<Half>(job, run);
  if (job.dtype == DType::bfloat16) dispatch_type<BFloat>(job, run);
}

}  // namespace
}  // namespace pylatent::cuda
