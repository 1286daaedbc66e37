#include "conv/operators.h"

#include <cmath>

#include "conv/blocks.h"

namespace pylatent::conv {
namespace {

constexpr int kPixelsAtOnce = 1024;  // whose moments are kept in float32

}  // namespace

Kernels<Kernel> kernels() {
  return usable_kernels<Kernel, avx512_kernel, avx2_kernel, neon_kernel>();
}

bool Convolution::uses_winograd(Sides out_size) const {
  const auto& [size, stride, dilation, padding] = layer_.window;
  if (size != Sides{3, 3} || dilation != Sides{1, 1} || stride[0] != stride[1] || stride[0] > 2 ||
      layer_.inputs % kLine)
    return false;
  const int64_t points = (kTile - 1) * stride[0] + 3,
                tiles = ceil_div(out_size[0], kTile) * ceil_div(out_size[1], kTile);
  // It must save enough to pay for the transforms, and for reading four times the weights.
  return points * points * tiles < 0.7 * 9 * out_size[0] * out_size[1];
}

void Convolution::operator()(const Call& call) const {
  const bool is_tiled = !call.input.bytes && uses_winograd(call.out_size);
  Packed& packed = is_tiled ? winograd_ : direct_;
  std::call_once(packed.once, [&] {
    packed.weights = (is_tiled ? pack_winograd : pack_direct)(layer_, call.threads);
  });
  (is_tiled ? run_winograd : run_direct)(layer_, packed.weights->get(), call);
}

void find_moments(const Kernel& kernel, const Images& images, double* moments, int threads) {
  const int channels = images.channels;
  const Blocks blocks(images.count, int64_t{images.height} * images.width, kPixelsAtOnce, 1,
                      threads, true);
  std::vector<float> sums(blocks.count() * 2 * channels);
  std::vector<Moments> parts(blocks.count());
  share(blocks.count(), threads, [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at) {
      parts[at] = {&sums[2 * at * channels], &sums[(2 * at + 1) * channels], 0};
      add_pixels(kernel, images.floats + blocks[at].first * channels, blocks[at].count, channels,
                 {0, channels}, parts[at]);
    }
  });
  for (int64_t image = 0; image < images.count; ++image)
    join_moments(&parts[image * blocks.per_run], blocks.per_run, channels,
                 moments + image * 2 * channels);
}

void group_scalings(const double* moments, int images, int channels, int groups, double epsilon,
                    const float* weight, const float* bias, float* scalings) {
  const int size = channels / groups;
  for (int image = 0; image < images; ++image, moments += 2 * channels, scalings += 3 * channels) {
    for (int first = 0; first < channels; first += size) {
      double mean = 0, variance = 0;
      for (int c = first; c < first + size; ++c) mean += moments[c] / size;
      for (int c = first; c < first + size; ++c)
        variance += (moments[channels + c] + (moments[c] - mean) * (moments[c] - mean)) / size;
      for (int c = first; c < first + size; ++c) {
        const double gain = weight[c] / std::sqrt(variance + epsilon);
        scalings[c] = mean;
        scalings[channels + c] = gain;
        scalings[2 * channels + c] = bias[c] + (scalings[c] - mean) * gain;  // for the rounded mean
      }
    }
  }
}

void apply_scalings(const Kernel& kernel, const Images& images, const Scalings& scalings,
                    float* out, int threads) {
  const int64_t pixels = int64_t{images.height} * images.width, channels = images.channels;
  share(images.count * pixels, threads, [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at)
      kernel.scale_floats(images.floats + at * channels, scalings.of(at / pixels, channels),
                          channels, out + at * channels);
  });
}

void gelu(const Kernel& kernel, const float* values, int64_t count, float* out, int threads) {
  share(count / kLine, threads, [&](int64_t first, int64_t last) {
    kernel.gelu(values + first * kLine, (last - first) * kLine, out + first * kLine);
  });
}

void max_pool(const Kernel& kernel, const Images& images, const Window& window, Sides out_size,
              float* out, int threads) {
  const int64_t channels = images.channels;
  share(int64_t{images.count} * out_size[0], threads, [&](int64_t first, int64_t last) {
    std::vector<const float*> pixels(window.size[0] * window.size[1]);
    for (int64_t row = first; row < last; ++row) {
      for (int column = 0; column < out_size[1]; ++column) {
        int count = 0;
        for (int i = 0; i < window.size[0]; ++i) {
          for (int j = 0; j < window.size[1]; ++j) {
            const int64_t y = row % out_size[0] * window.stride[0] - window.padding[0] +
                              i * window.dilation[0],
                          x = column * window.stride[1] - window.padding[1] +
                              j * window.dilation[1];
            if (0 <= y && y < images.height && 0 <= x && x < images.width)
              pixels[count++] =
                  images.floats +
                  ((row / out_size[0] * images.height + y) * images.width + x) * channels;
          }
        }
        kernel.maximum(pixels.data(), count, channels,
                       out + (row * out_size[1] + column) * channels);
      }
    }
  });
}

}  // namespace pylatent::conv
