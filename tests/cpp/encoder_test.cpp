// Random networks on every kernel that this CPU runs, against plain loops. Prints the kernels.
#include "vae/encoder.h"

#include <cmath>
#include <cstdio>
#include <deque>
#include <random>
#include <utility>

namespace pylatent::vae {
extern const Kernel wide_kernel;
}
using namespace pylatent::vae;

namespace {

std::mt19937 random_bits;
std::deque<std::vector<float>> weights;

Layer random_layer(int inputs, int outputs) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float>& values = weights.emplace_back((inputs + 1) * outputs);
  for (float& value : values) value = uniform(random_bits) * std::sqrt(6.f / inputs);
  return {values.data(), values.data() + inputs * outputs, outputs};
}

Architecture random_network(int size, int channels, int padding, std::vector<int> convolutions,
                            std::vector<int> linears) {
  Architecture network{size, channels, padding, {}, {}};
  for (const int outputs : convolutions) {
    network.convolutions.push_back(random_layer(16 * std::exchange(channels, outputs), outputs));
    size = size / 2 + padding - 1;
  }
  channels *= size * size;
  for (const int outputs : linears)
    network.linears.push_back(random_layer(std::exchange(channels, outputs), outputs));
  return network;
}

// Channels last.
std::vector<double> convolved(const std::vector<double>& input, int side, int padding,
                              Layer layer) {
  const int channels = input.size() / side / side, after = side / 2 + padding - 1;
  std::vector<double> output;
  for (int pixel = 0; pixel < after * after; ++pixel) {
    for (int out = 0; out < layer.outputs; ++out) {
      double sum = layer.bias[out];
      for (int tap = 0; tap < 16; ++tap) {
        const int y = pixel / after * 2 + tap / 4 - padding,
                  x = pixel % after * 2 + tap % 4 - padding;
        if (y < 0 || y >= side || x < 0 || x >= side) continue;
        for (int c = 0; c < channels; ++c)
          sum +=
              input[(y * side + x) * channels + c] * layer.weight[(out * channels + c) * 16 + tap];
      }
      output.push_back(std::max(sum, 0.));
    }
  }
  return output;
}

std::vector<double> expected_outputs(const Architecture& network, std::vector<double> values) {
  int side = network.size;
  for (const Layer& layer : network.convolutions) {
    values = convolved(values, side, network.padding, layer);
    side = side / 2 + network.padding - 1;
  }
  for (const Layer& layer : network.linears) {
    std::vector<double> sums(layer.bias, layer.bias + layer.outputs);
    for (size_t at = 0; at < sums.size() * values.size(); ++at)
      sums[at / values.size()] += layer.weight[at] * std::max(values[at % values.size()], 0.);
    values = sums;
  }
  return values;
}

// A frame must be right alone, and have the same bits on a team and last in any batch.
bool is_right(const Architecture& network, const Kernel& kernel, std::vector<int> counts) {
  const int channels = network.channels, row = network.size * channels;
  std::vector<float> constants(2 * channels, 1 / 64.f);
  for (int c = 0; c < channels; ++c) constants[c] = 100 + c;
  std::vector<uint8_t> images(counts.back() * network.size * row);
  for (uint8_t& byte : images) byte = random_bits();
  std::vector<double> scaled;
  for (size_t at = images.size() - network.size * row; at < images.size(); ++at)
    scaled.push_back((images[at] - constants[at % channels]) / 64);
  const std::vector<double> expected = expected_outputs(network, scaled);

  Encoder encoder(network, kernel);
  const auto last_of = [&](int count, int threads) {
    const int half = expected.size() / 2, frame = network.size * row;
    std::vector<float> out(2 * count * half), last;
    encoder.encode({&images[images.size() - count * frame],
                    count,
                    {frame, row, channels, 1},
                    constants.data()},
                   out.data(), threads);
    for (int at = 0; at < 2 * half; ++at)
      last.push_back(out[((at / half + 1) * count - 1) * half + at % half]);
    return last;
  };
  const std::vector<float> alone = last_of(1, 1);
  double error = 0, norm = 0;
  for (size_t i = 0; i < alone.size(); ++i) {
    error = std::hypot(error, alone[i] - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  bool right = error < 1e-5 * norm && last_of(1, 3) == alone && last_of(2, 2) == alone;
  for (const int count : counts) right = right && last_of(count, 1) == alone;
  return right;
}

}  // namespace

int main() {
  auto all = kernels();

#ifdef WITH_WIDE
  all.emplace_back("wide", &wide_kernel);
#endif
  // Between them, these have every size of tile. The smallest takes every size of register block.
  const std::pair<Architecture, std::vector<int>> cases[] = {
      {random_network(64, 3, 0, {32, 32, 32, 64}, {66}), {2}},
      {random_network(32, 1, 1, {32, 32, 32}, {64, 32, 2}), {3}},
      {random_network(16, 3, 1, {32, 32}, {96, 20}), {2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 50}}};
  for (const auto& [name, kernel] : all) {
    for (const auto& [network, counts] : cases) {
      if (!is_right(network, *kernel, counts)) {
        std::printf("the network of size %d is wrong on %s\n", network.size, name.c_str());
        return 1;
      }
    }
    std::printf("%s\n", name.c_str());
  }
}
