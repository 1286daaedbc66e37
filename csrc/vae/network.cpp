// Chooses each layer's tiles, groups and offsets in memory, and transforms its weights.
#include "vae/network.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "common/winograd.h"

namespace pylatent::vae {
namespace {

constexpr int kWidestPanel = 32;

int ceiling(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Larger tiles multiply less, but have more weights to stream and more rounding error.
// At 8 the error exceeds 1e-5.
int tile_for(int side) {
  for (const int tile : {7, 5, 4, 3, 2})
    if (side % tile == 0) return tile;
  throw std::invalid_argument("no tile fits this layer");
}

Plan convolution_plan(int channels, int outputs, int side) {
  Plan plan{};
  plan.tile = tile_for(side);
  plan.tiles = side / plan.tile;
  plan.points = (plan.tile + 1) * (plan.tile + 1);
  plan.depth = std::min(2 * channels, kLine);
  plan.values.lines = 4 * channels / plan.depth;
  plan.products.lines = outputs / kLine;
  return plan;
}

Plan linear_plan(int inputs, int outputs) {
  Plan plan{};
  plan.tile = plan.tiles = plan.points = 1;
  plan.depth = kLine;
  plan.values.lines = inputs / kLine;
  plan.products.lines = ceiling(outputs, kWidestPanel) * kWidestPanel / kLine;
  return plan;
}

int64_t weight_count(const Plan& plan) {
  return int64_t{plan.points} * plan.values.lines * plan.depth * plan.products.lines * kLine;
}

// Enough tiles to pay for fetching the weights once, and few enough for their values to stay in L2.
int block_for(const Plan& plan, int lanes) {
  const int tiles = lanes > 8 ? 24 : 12, frame = plan.tiles * plan.tiles;
  if (frame == 1) return 2 * tiles;  // the most weights for each tile
  return frame % 16 == 0 ? std::max(tiles, 16) : tiles;
}

// Strides are odd numbers of cache lines, which spread over the cache's sets.
int64_t odd(int64_t floats) { return (ceiling(floats, kLine) | 1) * kLine; }

// Returns the size.
int64_t arrange(Slots& slots, int points, int run) {
  slots.point = odd(run);
  slots.line = odd(slots.point * points);
  return slots.line * slots.lines;
}

// An input is a channel of one of a cell's four pixels. Its taps are two pixels apart.
const float* taps_of(const Layer& layer, int channels, int64_t output, int input) {
  const int pixel = input / channels;
  return layer.weight + (output * channels + input % channels) * 16 + pixel / 2 * 4 + pixel % 2;
}

// In double precision, so that the transform itself adds next to no error.
void transform_weights(const Plan& plan, const Layer& layer, int columns, float* to) {
  const int inputs = plan.values.lines * plan.depth, channels = inputs / 4, m = plan.tile;
  const int64_t next_point = weight_count(plan) / plan.points;
  std::vector<double> at;
  for (int i = 0; i < 2 * (m + 1); ++i) at.push_back(tap_weight(m, 2, i / 2, i % 2));
  for (int64_t panel = 0; panel < layer.outputs; panel += columns) {
    const int count = static_cast<int>(std::min<int64_t>(columns, layer.outputs - panel));
    for (int input = 0; input < inputs; ++input, to += columns) {
      if (m == 1) {
        for (int i = 0; i < count; ++i) to[i] = layer.weight[(panel + i) * inputs + input];
        continue;
      }
      const float* taps = taps_of(layer, channels, panel, input);
      for (int y = 0; y <= m; ++y) {
        double left[kWidestPanel], right[kWidestPanel];
        for (int i = 0; i < count; ++i) {
          const float* tap = taps + i * channels * 16;
          left[i] = at[2 * y] * tap[0] + at[2 * y + 1] * tap[8];
          right[i] = at[2 * y] * tap[2] + at[2 * y + 1] * tap[10];
          if (m == 2) left[i] = float(left[i]), right[i] = float(right[i]);  // as multiply_by_taps
        }
        for (int x = 0; x <= m; ++x)
          for (int i = 0; i < count; ++i)
            to[(y * (m + 1) + x) * next_point + i] =
                static_cast<float>(at[2 * x] * left[i] + at[2 * x + 1] * right[i]);
      }
    }
  }
}

int64_t tap_count(const Plan& plan) { return plan.tile == 2 ? weight_count(plan) / 9 * 4 : 0; }

void arrange_taps(const Plan& plan, const Layer& layer, int lanes, float* to) {
  const int inputs = plan.values.lines * plan.depth, channels = inputs / 4;
  for (int64_t first = 0; first < layer.outputs; first += lanes) {
    for (int input = 0; input < inputs; ++input) {
      const float* taps = taps_of(layer, channels, first, input);
      for (const int tap : {0, 2, 8, 10})
        for (int i = 0; i < lanes; ++i) *to++ = taps[i * channels * 16 + tap] / 4;
    }
  }
}

}  // namespace

Network::Network(const Architecture& architecture, const Kernel& kernel)
    : kernel(kernel),
      size(architecture.size),
      channels(architecture.channels),
      padding(architecture.padding),
      outputs(architecture.linears.back().outputs) {
  std::vector<Layer> layers = architecture.convolutions;
  layers.insert(layers.end(), architecture.linears.begin(), architecture.linears.end());

  int side = size, width = channels, group = 1;  // of a layer's input
  int64_t weights_size = 0, values_size = 0, products_size = 0;
  scratch_size = 0;
  const auto reserve = [this](int64_t floats) {  // with room for the unused lanes of a last vector
    return std::exchange(scratch_size, scratch_size + (floats / kLine + 2) * kLine);
  };
  for (size_t i = 0; i < layers.size(); ++i) {
    Stage stage{};
    Plan& plan = stage.plan;
    if (i < architecture.convolutions.size()) {
      const int64_t span = side + 2 * padding;
      side = span / 2 - 1;
      if (!padding && side > 2) side -= side % 2;  // the next layer never reads an odd last row
      plan = convolution_plan(width, layers[i].outputs, side);
      const int64_t row = odd(span * width);
      plan.input = {span * row, row, width};
      stage.inside = padding * (row + width);
    } else {
      plan = linear_plan(side * side * width, layers[i].outputs);
      plan.input = {side * side * width, side * width, width};
      side = 1;
    }
    width = plan.products.lines * kLine;
    plan.relu = i + 1 < layers.size();

    const int frame_tiles = plan.tiles * plan.tiles;
    stage.block = i ? block_for(plan, kernel.lanes) : plan.tiles;
    stage.group = group = std::max(group, stage.block / frame_tiles);
    // The first pixel of each row begins a cache line. The first layer reads the bytes themselves.
    if (i) stage.input = reserve(group * plan.input.frame + kLine) + (-stage.inside & (kLine - 1));
    values_size = std::max(values_size, arrange(plan.values, plan.points,
                                                stage.block * slot_size(plan.depth, kernel.lanes)));
    products_size =
        std::max(products_size, arrange(plan.products, plan.points, stage.block * kLine));
    weights_size += weight_count(plan) + width + tap_count(plan);
    multiplications += frame_tiles * weight_count(plan);
    stages.push_back(stage);
  }
  const int first = stages[0].plan.tile;
  if (size % kLine || size * channels > kLongestRow || (first != 4 && first != 5))
    throw std::invalid_argument("the first layer does not take frames of this size");
  Stage result{};
  result.plan.input = {width, width, width};
  result.group = group;
  result.input = reserve(int64_t{group} * width);
  stages.push_back(result);
  values = reserve(values_size);
  products = reserve(products_size);

  weights = zeros(weights_size);
  float* next = weights.get();
  for (size_t i = 0; i < layers.size(); ++i) {
    Plan& plan = stages[i].plan;
    plan.output = stages[i + 1].plan.input;
    plan.weights = next;
    transform_weights(plan, layers[i], kernel.columns, next);
    plan.bias = next += weight_count(plan);
    std::copy_n(layers[i].bias, layers[i].outputs, next);
    plan.taps = next += plan.products.lines * kLine;
    if (plan.tile == 2) arrange_taps(plan, layers[i], kernel.lanes, next);
    next += tap_count(plan);
  }
}

}  // namespace pylatent::vae
