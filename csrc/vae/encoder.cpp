// The driver: takes groups of frames through the layers, and splits a batch over threads.
#include "vae/encoder.h"

#include <algorithm>
#include <atomic>

#include "common/threads.h"
#include "vae/team.h"

namespace pylatent::vae {
namespace {

// For each byte of a row.
struct Scaling {
  alignas(64) float offsets[kLongestRow], gains[kLongestRow];
};

// One thread's pass through the network.
struct Pass {
  const Network& network;
  const Frames& batch;
  const Scaling& scaling;
  Member member;
  float* shared;  // scratch memory: the whole team's
  float* own;

  // Other strides go through `staged`.
  Pixels pixels_of(int64_t frame, uint8_t* staged) const {
    const int size = network.size, channels = network.channels;
    const auto [next_frame, next_row, next_pixel, next_channel] = batch.strides;
    Pixels pixels{batch.images + frame * next_frame,
                  next_row,
                  size,
                  channels,
                  network.padding,
                  scaling.offsets,
                  scaling.gains};
    if (next_pixel == channels && (next_channel == 1 || channels == 1)) return pixels;
    for (int y = 0; y < size; ++y)
      for (int c = 0; c < channels; ++c)
        for (int x = 0; x < size; ++x)
          staged[(y * size + x) * channels + c] =
              pixels.bytes[y * next_row + x * next_pixel + c * next_channel];
    pixels.bytes = staged;
    pixels.row = size * channels;
    return pixels;
  }

  void apply_first(int64_t frame, float* output) {
    const Kernel& kernel = network.kernel;
    const Plan& plan = network.stages[0].plan;
    const Range lines{0, plan.products.lines};
    float *values = own + network.values, *products = own + network.products;
    uint8_t staged[kLongestRow * kLongestRow];
    const Pixels pixels = pixels_of(frame, staged);
    member.share(plan.tiles, [&](Range strips) {
      for (int strip = strips.first; strip < strips.last; ++strip) {
        kernel.pixels_to_points(plan, pixels, strip, values);
        kernel.multiply(plan, values, plan.tiles, lines, products);
        kernel.from_points(plan, products, {strip * plan.tiles, (strip + 1) * plan.tiles}, lines,
                           output);
      }
    });
  }

  void take_steps(const Plan& plan, int block, const float* input, Range all, Range lines,
                  float* output) const {
    const Kernel& kernel = network.kernel;
    float *values = own + network.values, *products = own + network.products;
    for (int first = all.first; first < all.last; first += block) {
      const Range tiles{first, std::min(first + block, all.last)};
      kernel.to_points(plan, input, tiles, values);
      kernel.multiply(plan, values, tiles.last - first, lines, products);
      kernel.from_points(plan, products, tiles, lines, output);
    }
  }

  // A team shares out the tiles of a wide, shallow output, whose input is then mostly in the same
  // core's cache. Otherwise it shares out the channels, and with them the weights.
  void apply(const Stage& stage, const float* input, int frames, float* output) {
    const Plan& plan = stage.plan;
    const int tiles = frames * plan.tiles * plan.tiles, wide = network.kernel.columns / kLine;
    const bool by_tiles = tiles >= std::max(plan.products.lines / 2, 2) * member.team_size();
    member.share(by_tiles ? tiles : plan.products.lines / wide, [&](Range part) {
      take_steps(
          plan, stage.block, input, by_tiles ? part : Range{0, tiles},
          by_tiles ? Range{0, plan.products.lines} : Range{part.first * wide, part.last * wide},
          output);
    });
  }

  // A stage's input for a group of frames, made from the smaller groups of the stages before it.
  const float* input_of(size_t index, int64_t first, int frames) {
    const Stage& stage = network.stages[index];
    float* input = shared + stage.input;
    const int group = network.stages[index - 1].group;
    for (int done = 0; done < frames; done += group) {
      const int count = std::min(group, frames - done);
      float* to = input + stage.inside + done * stage.plan.input.frame;
      if (index == 1) {
        apply_first(first + done, to);
      } else {
        apply(network.stages[index - 1], input_of(index - 1, first + done, count), count, to);
      }
    }
    return input;
  }

  // At most a group of frames. `out` is null for all of a team but one.
  void encode(int64_t first, int64_t last, float* out) {
    const int half = network.outputs / 2;
    const float* from = input_of(network.stages.size() - 1, first, static_cast<int>(last - first));
    for (int64_t frame = first; out && frame < last; ++frame) {
      std::copy_n(from, half, out + frame * half);
      std::copy_n(from + half, half, out + (batch.count + frame) * half);
      from += network.stages.back().plan.input.frame;
    }
  }
};

}  // namespace

Kernels<Kernel> kernels() {
  return usable_kernels<Kernel, avx512_kernel, avx2_kernel, neon_kernel>();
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
  // Equal groups, equally many for each thread. Any free thread takes the next, in case a core is
  // busy.
  const int64_t groups = ((batch.count - 1) / (parts * network.stages.back().group) + 1) * parts;
  std::atomic<int64_t> taken{0};
  Team team{parts};
  run_parts(parts, [&](int part) {
    float* own = scratch[part].get();
    Team alone{1};
    Pass pass{network,
              batch,
              scaling,
              together ? Member(team, part) : Member(alone, 0),
              together ? scratch[0].get() : own,
              own};
    if (together) return pass.encode(0, 1, part ? nullptr : out);
    for (int64_t group; (group = taken++) < groups;)
      pass.encode(batch.count * group / groups, batch.count * (group + 1) / groups, out);
  });

  std::lock_guard lock(mutex_);
  std::move(scratch.rbegin(), scratch.rend(), std::back_inserter(idle_));
}

}  // namespace pylatent::vae
