// From a call to launches. The caller says how to run one: on the device, or in a loop on the host.
#pragma once

#include "preprocess/cuda/body.h"

namespace pylatent::cuda {
namespace {

constexpr int kBlockThreads = 256;

inline uint64_t blocks_for(const Launch& launch) {
  return (launch.threads + kBlockThreads - 1) / kBlockThreads;
}

template <class Out, int C, class Run>
void dispatch_channels(const Call& call, int64_t first_channel, Run& run) {
  Launch launch{};
  launch.call = call;
  launch.call.images += first_channel * call.channel_stride;
  launch.call.out = static_cast<Out*>(call.out) +
                    first_channel * (call.channels_last ? 1 : call.height * call.width);
  for (int c = 0; c < C; ++c) {
    launch.offset[c] = call.constants[first_channel + c];
    launch.gain[c] = call.constants[call.channels + first_channel + c];
    launch.fill[c] = call.constants[2 * call.channels + first_channel + c];
  }
  const auto start = [&](auto body, int64_t threads_per_row) {
    launch.threads_per_row = threads_per_row;
    launch.threads = call.count * call.height * threads_per_row;
    run(body, launch);
  };

  constexpr int lanes = kStoreBytes / sizeof(Out);
  if (row_length(call) % lanes == 0 && reinterpret_cast<uintptr_t>(call.out) % kStoreBytes == 0) {
    if (!call.channels_last) return start(ByPlanes<Out, lanes, C>{}, row_length(call) / lanes);
    if constexpr (C > 1) {
      if (call.channels == C) return start(ByElements<Out, lanes, C>{}, row_length(call) / lanes);
    }
  }
  start(ByPlanes<Out, 1, C>{}, call.width);
}

template <class Out, class Run>
void dispatch_type(const Call& call, Run& run) {
  for (int64_t first = 0; first < call.channels; first += kChannelsPerLaunch) {
    const int64_t left = call.channels - first;
    if (left == 1) dispatch_channels<Out, 1>(call, first, run);
    if (left == 2) dispatch_channels<Out, 2>(call, first, run);
    if (left == 3) dispatch_channels<Out, 3>(call, first, run);
    if (left >= 4) dispatch_channels<Out, 4>(call, first, run);
  }
}

// run(body, launch) must call body(launch, thread) for every thread of blocks_for(launch) blocks.
template <class Run>
void dispatch(const Call& request, Run run) {
  if (request.count * request.height * request.width == 0) return;
  const Call call = simplified(request);
  if (call.dtype == DType::float32) dispatch_type<float>(call, run);
  if (call.dtype == DType::float16) dispatch_type<Half>(call, run);
  if (call.dtype == DType::bfloat16) dispatch_type<BFloat>(call, run);
}

}  // namespace
}  // namespace pylatent::cuda
