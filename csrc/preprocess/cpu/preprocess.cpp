// The driver: simplifies a call, picks its kernel and splits its rows over threads.
#include "preprocess/cpu/preprocess.h"

#include <algorithm>

#include "common/threads.h"
#include "preprocess/cpu/plan.h"

namespace pylatent::cpu {
namespace {

constexpr int64_t kPage = 4096;
// Less output than this is likely to be in the cache already.
constexpr int64_t kPrefetchFrom = 16 << 20;
// Less output than this is written sooner than a thread wakes.
constexpr int64_t kBytesPerThread = 256 << 10;

struct InstructionSet {
  const char* name;
  int lanes;
  Kernel* kernel;
  int64_t stream_from = 0;  // bytes of output
};

const std::vector<InstructionSet>& supported() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#ifdef PYLATENT_X86
    if (__builtin_cpu_supports("avx512bw"))
      found.push_back({"avx512", 16, avx512_kernel, 32 << 20});
    if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", 8, avx2_kernel, 96 << 20});
#endif
#ifdef PYLATENT_NEON
    found.push_back({"neon", 4, neon_kernel});
#endif
    found.push_back({"portable", 1, portable_kernel});
    return found;
  }();
  return sets;
}

// Hardware prefetch starts afresh at each page, and small planes are only a few pages long.
uintptr_t prefetch_distance(const Call& call, int64_t bytes) {
  if (bytes < kPrefetchFrom) return 0;
  const int64_t image_bytes = bytes / call.count;
  return image_bytes <= 16 * kPage ? image_bytes : kPage;
}

std::vector<float> constants_table(const Call& call, int64_t length) {
  std::vector<float> table(3 * length);
  for (int64_t c = 0; c < call.channels; ++c) {
    const float offset = call.constants[c], gain = call.constants[call.channels + c];
    const float fill = (call.constants[2 * call.channels + c] - offset) * gain;
    for (int64_t at = c; at < length; at += call.channels) {
      table[at] = offset;
      table[length + at] = gain;
      table[2 * length + at] = fill;
    }
  }
  return table;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.emplace_back(set.name);
  return names;
}

void preprocess(const Call& request, int instruction_set, int threads, Stores stores) {
  const int64_t bytes =
      request.count * request.height * request.width * request.channels * element_bytes(request);
  if (bytes == 0) return;
  const Call call = simplified(request);

  const InstructionSet* set = &supported().at(instruction_set);
  while (set->lanes > row_length(call)) ++set;

  const int64_t constants_length = call.channels_last ? row_length(call) : call.channels;
  const std::vector<float> constants = constants_table(call, constants_length);
  const bool aligned = reinterpret_cast<uintptr_t>(call.out) % kCacheLine == 0 &&
                       row_length(call) * element_bytes(call) % kCacheLine == 0;
  const bool stream =
      stores == Stores::by_size ? bytes >= set->stream_from : stores == Stores::streamed;
  const Plan plan{call, constants.data(), constants_length, stream && aligned,
                  prefetch_distance(call, bytes)};

  const int64_t rows = call.count * call.height;
  const int parts = static_cast<int>(
      std::max<int64_t>(1, std::min({int64_t{threads}, rows, bytes / kBytesPerThread})));
  // The spare line keeps threads from sharing one.
  const int64_t staging_bytes =
      std::max(kStagingBytes, call.width * call.channels) + kStagingSlack + kCacheLine;
  std::vector<uint8_t> staging(parts * staging_bytes);
  run_parts(parts, [&](int part) {
    set->kernel(plan, rows * part / parts, rows * (part + 1) / parts,
                &staging[part * staging_bytes]);
  });
}

}  // namespace pylatent::cpu
