// The driver: takes groups of frames through the layers, and splits a batch over threads.
#include "encoder/encoder.h"

#include <algorithm>

#include "cpu/threads.h"
#include "encoder/team.h"

namespace pylatent::encoder {
namespace {

constexpr int kLongestRow = 64 * 3;
constexpr int kLargestTeam = 4;  // more would mostly wait for each other

// For each byte of a row.
struct Scaling {
  alignas(64) float offsets[kLongestRow], gains[kLongestRow];
};

// One thread's way through the network.
struct Pass {
  const Network& network;
  const Frames& batch;
  const Scaling& scaling;
  Member member;
  float* shared;  // scratch memory: the whole team's
  float* own;

  void scale(int64_t frame, Range rows, float* to) const {
    const int channels = network.channels, length = network.size * channels;
    const auto [next_frame, next_row, next_pixel, next_channel] = batch.strides;
    const bool dense = next_pixel == channels && (next_channel == 1 || channels == 1);
    uint8_t staged[kLongestRow];
    for (int y = rows.first; y < rows.last; ++y) {
      const uint8_t* row = batch.images + frame * next_frame + y * next_row;
      for (int c = 0; !dense && c < channels; ++c)
        for (int x = 0; x < network.size; ++x)
          staged[x * channels + c] = row[x * next_pixel + c * next_channel];
      network.kernel.scale(dense ? row : staged, scaling.offsets, scaling.gains, length,
                           to + y * network.stages[0].plan.input.row);
    }
  }

  // Takes tiles through the three steps. `team` shares each step, and `scratch` is its memory.
  void take_steps(const Stage& stage, Range all, Member& team, float* scratch,
                  float* output) const {
    const Kernel& kernel = network.kernel;
    const Plan& plan = stage.plan;
    float *values = scratch + network.values, *products = scratch + network.products;
    for (int first = all.first; first < all.last; first += stage.block) {
      const Range tiles{first, std::min(first + stage.block, all.last)};
      team.share(plan.values.lines, [&](Range lines) {
        kernel.to_points(plan, shared + stage.input, tiles, lines, values);
      });
      team.share(plan.points * plan.products.lines * kLine / kernel.columns, [&](Range panels) {
        kernel.multiply(plan, values, tiles.last - first, panels, products);
      });
      team.share(plan.products.lines,
                 [&](Range lines) { kernel.from_points(plan, products, tiles, lines, output); });
    }
  }

  // A team shares out the tiles if there are plenty, and otherwise the weights.
  void apply(const Stage& stage, int frames, float* output) {
    const int tiles = frames * stage.plan.tiles * stage.plan.tiles;
    if (tiles < 4 * member.team_size())
      return take_steps(stage, {0, tiles}, member, shared, output);
    Member alone(nullptr);
    member.share(tiles, [&](Range part) { take_steps(stage, part, alone, own, output); });
  }

  // Gives a stage its input for a group of frames, from the smaller groups of the stages before it.
  void fill(size_t index, int64_t first, int frames) {
    const Stage& stage = network.stages[index];
    const int group = index ? network.stages[index - 1].group : 1;
    for (int done = 0; done < frames; done += group) {
      float* to = shared + stage.input + stage.inside + done * stage.plan.input.frame;
      if (index == 0) {
        member.share(network.size, [&](Range rows) { scale(first + done, rows, to); });
      } else {
        fill(index - 1, first + done, std::min(group, frames - done));
        apply(network.stages[index - 1], std::min(group, frames - done), to);
      }
    }
  }

  void encode(int64_t first, int64_t last, float* out) {
    const Stage& result = network.stages.back();
    for (; first < last; first += result.group) {
      const int frames = static_cast<int>(std::min<int64_t>(result.group, last - first));
      fill(network.stages.size() - 1, first, frames);
      member.share(frames, [&](Range part) {
        for (int i = part.first; i < part.last; ++i)
          std::copy_n(shared + result.input + i * result.plan.input.frame, network.outputs,
                      out + (first + i) * network.outputs);
      });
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
  const bool together = batch.count == 1 && threads > 1;
  const int parts =
      static_cast<int>(std::min<int64_t>(threads, together ? kLargestTeam : batch.count));
  if (parts < 1) return;
  std::vector<Buffer> scratch;
  for (std::lock_guard lock(mutex_); int(scratch.size()) < parts && !idle_.empty();
       idle_.pop_back())
    scratch.push_back(std::move(idle_.back()));
  while (int(scratch.size()) < parts) scratch.push_back(zeros(network.scratch_size));

  Scaling scaling;
  for (int c = 0; c < network.channels; ++c) {
    for (int at = c; at < kLongestRow; at += network.channels) {
      scaling.offsets[at] = batch.constants[c];
      scaling.gains[at] = batch.constants[network.channels + c];
    }
  }
  Member::Team team{parts};
  cpu::run_parts(parts, [&](int part) {
    float* own = scratch[part].get();
    if (together) {
      Pass{network, batch, scaling, Member(&team), scratch[0].get(), own}.encode(0, 1, out);
    } else {
      Pass{network, batch, scaling, Member(nullptr), own, own}.encode(
          batch.count * part / parts, batch.count * (part + 1) / parts, out);
    }
  });

  std::lock_guard lock(mutex_);
  std::move(scratch.rbegin(), scratch.rend(), std::back_inserter(idle_));
}

}  // namespace pylatent::encoder
