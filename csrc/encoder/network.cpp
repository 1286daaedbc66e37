// Chooses each layer's tiles, groups and place in memory, and transforms its weights.
#include "encoder/network.h"

#include <algorithm>
#include <stdexcept>

#include "encoder/winograd.h"

namespace pylatent::encoder {
namespace {

constexpr int kWidestPanel = 32;

int ceiling(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Larger tiles multiply less, but have more weights to stream and more rounding error.
int tile_for(int side) {
  for (const int tile : {5, 4, 3})
    if (side % tile == 0) return tile;
  return side == 2 ? 2 : 5;
}

Plan convolution_plan(int channels, int outputs, int side, int padding) {
  Plan plan{};
  plan.tile = tile_for(side);
  plan.tiles = ceiling(side, plan.tile);
  if (padding && side % plan.tile) throw std::invalid_argument("tiles would cover the padding");
  plan.points = (plan.tile + 1) * (plan.tile + 1);
  plan.depth = std::min(2 * channels, kLine);
  plan.input_lines = 4 * channels / plan.depth;
  plan.output_lines = outputs / kLine;
  return plan;
}

Plan linear_plan(int inputs, int outputs) {
  Plan plan{};
  plan.tile = plan.tiles = plan.points = 1;
  plan.depth = kLine;
  plan.input_lines = inputs / kLine;
  plan.output_lines = ceiling(outputs, kWidestPanel) * kWidestPanel / kLine;
  return plan;
}

int64_t weight_count(const Plan& plan) {
  return int64_t{plan.points} * plan.input_lines * plan.depth * plan.output_lines * kLine;
}

// In double precision, so that each transformed weight is rounded once.
void transform_weights(const Plan& plan, const Layer& layer, int columns, float* to) {
  const int inputs = plan.input_lines * plan.depth, channels = inputs / 4, m = plan.tile;
  const int64_t next_point = weight_count(plan) / plan.points;
  std::vector<double> taps;
  for (int i = 0; i < 2 * (m + 1); ++i) taps.push_back(tap_weight(m, i / 2, i % 2));
  for (int panel = 0; panel < layer.outputs; panel += columns) {
    for (int input = 0; input < inputs; ++input) {
      for (int output = panel; output < std::min(panel + columns, layer.outputs); ++output) {
        float* at = to + int64_t{panel} * inputs + input * columns + output - panel;
        if (m == 1) {
          *at = layer.weight[int64_t{output} * inputs + input];
          continue;
        }
        // An input is a channel of one of a cell's four pixels. Its taps are two pixels apart.
        const int pixel = input / channels;
        const float* w =
            layer.weight + (output * channels + input % channels) * 16 + pixel / 2 * 4 + pixel % 2;
        for (int y = 0; y <= m; ++y) {
          const double left = taps[2 * y] * w[0] + taps[2 * y + 1] * w[8];
          const double right = taps[2 * y] * w[2] + taps[2 * y + 1] * w[10];
          for (int x = 0; x <= m; ++x, at += next_point)
            *at = static_cast<float>(taps[2 * x] * left + taps[2 * x + 1] * right);
        }
      }
    }
  }
}

}  // namespace

Network::Network(const Architecture& architecture, const Kernel& kernel)
    : kernel(kernel),
      size(architecture.size),
      channels(architecture.channels),
      outputs(architecture.linears.back().outputs) {
  std::vector<Layer> layers = architecture.convolutions;
  layers.insert(layers.end(), architecture.linears.begin(), architecture.linears.end());
  const int padding = architecture.padding;

  // `side` and `width` describe a layer's input; tiles may write beyond it, up to `written`.
  int side = size, written = size, width = channels, group = 1;
  int64_t weights_size = 0, values_size = 0, products_size = 0;
  scratch_size = 0;
  const auto reserve = [this](int64_t floats) {  // with room for the unused lanes of a last vector
    return std::exchange(scratch_size, scratch_size + (floats / kLine + 2) * kLine);
  };
  for (size_t i = 0; i < layers.size(); ++i) {
    Stage stage{};
    Plan& plan = stage.plan;
    if (i < architecture.convolutions.size()) {
      side = side / 2 + padding - 1;
      if (!padding && side > 2) side -= side % 2;  // the next layer never reads an odd last row
      plan = convolution_plan(width, layers[i].outputs, side, padding);
      const int64_t span = std::max(written + padding, 2 * plan.tiles * plan.tile + 2);
      plan.input = {span * span * width, span * width, width};
      stage.inside = padding * (span + 1) * width;
    } else {
      plan = linear_plan(side * side * width, layers[i].outputs);
      plan.input = {side * side * width, side * width, width};
      side = 1;
    }
    written = plan.tiles * plan.tile;
    width = plan.output_lines * kLine;
    plan.relu = i + 1 < layers.size();
    plan.line_stride =
        (plan.points | 1) * kLine;  // odd, so that lines spread over the cache's sets

    const int frame_tiles = plan.tiles * plan.tiles;
    stage.block = weight_count(plan) * 4 < (128 << 10) ? 6 : 24;
    stage.group = group = std::max(group, stage.block / frame_tiles);
    stage.input = reserve(group * plan.input.frame);
    values_size = std::max<int64_t>(values_size, stage.block * plan.input_lines * plan.line_stride);
    products_size =
        std::max<int64_t>(products_size, stage.block * plan.output_lines * plan.line_stride);
    weights_size += weight_count(plan) + width;
    multiplications += frame_tiles * weight_count(plan);
    stages.push_back(stage);
  }
  Stage result{};
  result.plan.input = {width, width, width};
  result.group = group;
  result.input = reserve(int64_t{group} * width);
  stages.push_back(result);
  frame = reserve(size * size * channels);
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
    next += plan.output_lines * kLine;
  }
}

}  // namespace pylatent::encoder
