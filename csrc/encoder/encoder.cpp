// The driver: takes groups of frames through the layers, and splits a batch over threads.
#include "encoder/encoder.h"

#include <algorithm>

#include "cpu/preprocess.h"
#include "cpu/threads.h"

namespace pylatent::encoder {
namespace {

// One thread's way through the network.
struct Pass {
  const Network& network;
  const Frames& batch;
  float* scratch;

  void scale(int64_t frame, float* to) const {
    const int64_t size = network.size, row = size * network.channels;
    const int64_t next_row = network.stages[0].plan.input.row;
    float* dense = next_row == row ? to : scratch + network.frame;
    const auto& strides = batch.strides;
    cpu::preprocess({batch.images + frame * strides[0], 1, size, size, network.channels, strides[0],
                     strides[1], strides[2], strides[3], batch.constants, nullptr, nullptr, nullptr,
                     dense, DType::float32, true},
                    0, 1, cpu::Stores::cached);
    for (int y = 0; dense != to && y < size; ++y)
      std::copy_n(dense + y * row, row, to + y * next_row);
  }

  void apply(const Stage& stage, int frames, float* output) const {
    const Kernel& kernel = network.kernel;
    const Plan& plan = stage.plan;
    float *values = scratch + network.values, *products = scratch + network.products;
    const int tiles = frames * plan.tiles * plan.tiles;
    const int panels = plan.points * plan.output_lines * kLine / kernel.columns;
    for (int first = 0; first < tiles; first += stage.block) {
      const int last = std::min(first + stage.block, tiles);
      kernel.to_points(plan, scratch + stage.input, values, first, last);
      kernel.multiply(plan, values, products, last - first, 0, panels);
      kernel.from_points(plan, products, output, first, last);
    }
  }

  // Gives a stage its input for a group of frames, from the smaller groups of the stages before it.
  void fill(size_t index, int64_t first, int frames) const {
    const Stage& stage = network.stages[index];
    const int group = index ? network.stages[index - 1].group : 1;
    for (int done = 0; done < frames; done += group) {
      float* to = scratch + stage.input + stage.inside + done * stage.plan.input.frame;
      if (index == 0) {
        scale(first + done, to);
      } else {
        fill(index - 1, first + done, std::min(group, frames - done));
        apply(network.stages[index - 1], std::min(group, frames - done), to);
      }
    }
  }

  void encode(int64_t first, int64_t last, float* out) const {
    const Stage& result = network.stages.back();
    for (; first < last; first += result.group) {
      const int frames = static_cast<int>(std::min<int64_t>(result.group, last - first));
      fill(network.stages.size() - 1, first, frames);
      for (int i = 0; i < frames; ++i)
        std::copy_n(scratch + result.input + i * result.plan.input.frame, network.outputs,
                    out + (first + i) * network.outputs);
    }
  }
};

}  // namespace

std::vector<std::pair<std::string, const Kernel*>> kernels() {
  std::vector<std::pair<std::string, const Kernel*>> found;
#ifdef PYLATENT_X86
  if (__builtin_cpu_supports("avx512f")) found.emplace_back("avx512", &avx512_kernel);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.emplace_back("avx2", &avx2_kernel);
#endif
#ifdef PYLATENT_NEON
  found.emplace_back("neon", &neon_kernel);
#endif
  return found;
}

void Encoder::encode(const Frames& batch, float* out, int threads) {
  const int parts = static_cast<int>(std::min<int64_t>(threads, batch.count));
  if (parts < 1) return;
  std::vector<Buffer> scratch;
  for (std::lock_guard lock(mutex_); int(scratch.size()) < parts && !idle_.empty();
       idle_.pop_back())
    scratch.push_back(std::move(idle_.back()));
  while (int(scratch.size()) < parts) scratch.push_back(zeros(network.scratch_size));

  cpu::run_parts(parts, [&](int part) {
    Pass{network, batch, scratch[part].get()}.encode(batch.count * part / parts,
                                                     batch.count * (part + 1) / parts, out);
  });

  std::lock_guard lock(mutex_);
  std::move(scratch.rbegin(), scratch.rend(), std::back_inserter(idle_));
}

}  // namespace pylatent::encoder
