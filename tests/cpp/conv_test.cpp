// The operators against plain loops in double, on random layers. Every array has its exact size.
#include <cmath>
#include <cstdio>
#include <random>

#include "conv/operators.h"

namespace pylatent::conv {
extern const Kernel wide_kernel;
}
using namespace pylatent;
using namespace pylatent::conv;

namespace {

std::mt19937 generator;
int between(int least, int most) { return least + generator() % (most - least + 1); }

std::vector<float> random_floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = between(-1000, 1000) / 500.f;
  return values;
}

template <class T>
bool is_close(const std::vector<T>& found, const std::vector<double>& expected) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < found.size(); ++i)
    error += std::pow(found[i] - expected[i], 2), norm += std::pow(expected[i], 2);
  return std::sqrt(error) <= 3e-6 * std::sqrt(norm);
}

std::vector<double> moments_of(const std::vector<double>& values, int images, int channels) {
  std::vector<double> moments(images * 2 * channels);
  const size_t each = values.size() / images, pixels = each / channels;
  const auto mean = [&](size_t i) { return &moments[i / each * 2 * channels + i % channels]; };
  for (size_t i = 0; i < values.size(); ++i) *mean(i) += values[i] / pixels;
  for (size_t i = 0; i < values.size(); ++i)
    mean(i)[channels] += std::pow(values[i] - *mean(i), 2) / pixels;
  return moments;
}

std::vector<double> scaled(std::vector<double> values, const Scalings& scalings, int images,
                           int channels) {
  for (size_t i = 0; scalings.values && i < values.size(); ++i) {
    const Scaling own = scalings.of(i / (values.size() / images), channels);
    double& x = values[i];
    x = (x - own.mean[i % channels]) * own.gain[i % channels] + own.bias[i % channels];
    if (own.activation == Activation::relu) x = std::max(x, 0.);
    if (own.activation == Activation::silu) x /= 1 + std::exp(-x);
  }
  return values;
}

// Calls visit(output pixel, tap, input pixel) for each tap that is not on padding.
template <class Visit>
void each_tap(const Images& in, const Window& window, Sides out, Visit visit) {
  const auto& [size, stride, dilation, padding] = window;
  for (int pixel = 0; pixel < in.count * out[0] * out[1]; ++pixel) {
    for (int tap = 0; tap < size[0] * size[1]; ++tap) {
      const int y = pixel / out[1] % out[0] * stride[0] + tap / size[1] * dilation[0] - padding[0],
                x = pixel % out[1] * stride[1] + tap % size[1] * dilation[1] - padding[1];
      if (0 <= y && y < in.height && 0 <= x && x < in.width)
        visit(pixel, tap, (pixel / out[1] / out[0] * in.height + y) * in.width + x);
    }
  }
}

// By its number, a case is tiled, 1x1, a first layer of bytes, or anything.
bool convolves_rightly(const Kernel& kernel, int number, int& tiled) {
  const int kind = number % 4, step = between(1, 2);
  const bool is_deep = number % 40 < 2, is_large = number % 20 > 15, is_bytes = kind == 2;
  Window window{{3, 3}, {step, step}, {1, 1}, {between(0, 2), between(0, 2)}};
  if (kind == 1) window.size = {1, 1}, window.padding = {};
  for (int axis = 0; kind > 1 && axis < 2; ++axis) {
    window.size[axis] = between(1, 5), window.stride[axis] = between(1, 4);
    window.dilation[axis] = between(1, 2);
  }
  const int inputs = is_deep ? 528 : kind == 0 ? 16 * between(1, 2) : between(1, is_bytes ? 4 : 40);
  const int outputs = 16 * (is_deep ? 9 : between(1, 3)), taps = window.size[0] * window.size[1];
  Sides out_size, size;
  for (int axis = 0; axis < 2; ++axis) {
    out_size[axis] = is_deep ? 4 : between(kind ? 1 : 3, is_large ? 36 : 12);
    const int reach = (out_size[axis] - 1) * window.stride[axis] +
                      (window.size[axis] - 1) * window.dilation[axis] + 1;
    size[axis] = std::max(reach - window.padding[axis] + between(-2, window.stride[axis] - 1), 1);
  }
  const int count = is_deep ? 1 : between(1, 3);
  const size_t each_in = size[0] * size[1] * inputs, each_out = out_size[0] * out_size[1] * outputs;
  const auto floats = random_floats(count * each_in), shortcut = random_floats(count * each_out);
  const auto weights = random_floats(outputs * taps * inputs), bias = random_floats(outputs);
  const auto constants = random_floats(count * 3 * inputs);
  std::vector<uint8_t> bytes(floats.size());
  for (uint8_t& byte : bytes) byte = generator();
  const Images input{is_bytes ? nullptr : floats.data(),
                     is_bytes ? bytes.data() : nullptr,
                     count,
                     size[0],
                     size[1],
                     inputs};
  const Scalings scalings{is_bytes || between(0, 1) ? constants.data() : nullptr,
                          3 * inputs * between(0, 1), Activation(between(0, 2))};
  const bool relu = between(0, 1), has_shortcut = between(0, 1), has_moments = between(0, 1);

  const auto values = scaled(is_bytes ? std::vector<double>(bytes.begin(), bytes.end())
                                      : std::vector<double>(floats.begin(), floats.end()),
                             scalings, count, inputs);
  std::vector<double> expected(count * each_out);
  each_tap(input, window, out_size, [&](int pixel, int tap, int from) {
    for (int output = 0; output < outputs; ++output) {
      const float* weight = &weights[(output * taps + tap) * inputs];
      expected[pixel * outputs + output] = std::inner_product(
          weight, weight + inputs, &values[from * inputs], expected[pixel * outputs + output]);
    }
  });
  for (size_t i = 0; i < expected.size(); ++i) {
    expected[i] += bias[i % outputs] + (has_shortcut ? double{shortcut[i]} : 0);
    if (relu) expected[i] = std::max(expected[i], 0.);
  }

  const Convolution convolution({kernel, inputs, outputs, window, weights.data(), bias.data()});
  tiled += !is_bytes && convolution.uses_winograd(out_size);
  // Of the images from `first` on. On threads, the output overwrites the shortcut.
  const auto run = [&](int first, int threads) {
    std::vector<float> out(shortcut.begin() + first * each_out, shortcut.end());
    std::vector<double> moments(has_moments * (count - first) * 2 * outputs);
    const float* added = threads > 1 ? out.data() : &shortcut[first * each_out];
    if (threads == 1) std::fill(out.begin(), out.end(), NAN);
    Call call{input,
              scalings,
              out_size,
              out.data(),
              has_shortcut ? added : nullptr,
              relu,
              has_moments ? moments.data() : nullptr,
              threads};
    call.input.count -= first;
    if (is_bytes) call.input.bytes += first * each_in;
    if (!is_bytes) call.input.floats += first * each_in;
    if (scalings.values) call.scalings.values += first * scalings.image_stride;
    convolution(call);
    return std::pair(out, moments);
  };
  const auto [out, moments] = run(0, 1);
  const auto [last_out, last_moments] = run(count - 1, between(2, 5));
  return is_close(out, expected) &&
         (!has_moments || is_close(moments, moments_of(expected, count, outputs))) &&
         std::equal(last_out.rbegin(), last_out.rend(), out.rbegin()) &&
         std::equal(last_moments.rbegin(), last_moments.rend(), moments.rbegin());
}

bool scales_and_pools_rightly(const Kernel& kernel) {
  const int count = between(1, 2), channels = 16 * between(1, 5), threads = between(1, 3);
  const Sides size{between(3, 40), between(3, 40)};
  const auto floats = random_floats(count * size[0] * size[1] * channels);
  const auto constants = random_floats(count * 3 * channels);
  const std::vector<double> values(floats.begin(), floats.end());
  const Images images{floats.data(), nullptr, count, size[0], size[1], channels};

  std::vector<double> moments(count * 2 * channels);
  find_moments(kernel, images, moments.data(), threads);
  const Scalings scalings{constants.data(), 3 * channels, Activation(between(0, 2))};
  std::vector<float> normalised(floats.size());
  apply_scalings(kernel, images, scalings, normalised.data(), threads);

  const Window window{{between(2, 3), between(2, 3)}, {2, 1}, {1, 1}, {between(0, 1), 1}};
  const Sides out_size{size[0] / 2, size[1]};
  std::vector<float> pooled(count * out_size[0] * out_size[1] * channels), most(pooled.size(), -9);
  max_pool(kernel, images, window, out_size, pooled.data(), threads);
  each_tap(images, window, out_size, [&](int pixel, int, int from) {
    for (int c = 0; c < channels; ++c)
      most[pixel * channels + c] =
          std::max(most[pixel * channels + c], floats[from * channels + c]);
  });
  return is_close(moments, moments_of(values, count, channels)) && pooled == most &&
         is_close(normalised, scaled(values, scalings, count, channels));
}

// With `is_long`, the keys take several slices of a matrix.
bool attends_rightly(const Kernel& kernel, bool is_long) {
  const int images = between(1, 2), heads = between(1, 3), width = 16 * between(1, 5);
  const int queries = between(1, is_long ? 9 : 70), keys = is_long ? 530 : between(1, 40);
  const auto q = random_floats(images * queries * heads * width),  // tokens before heads
      k = random_floats(images * heads * keys * width), v = random_floats(k.size());
  std::vector<double> expected(q.size()), weights(keys);
  for (size_t at = 0; at < q.size(); at += width) {
    const size_t first = (at / width / heads / queries * heads + at / width % heads) * keys * width;
    double sum = 0;
    for (int key = 0; key < keys; ++key)
      sum += weights[key] =
          std::exp(0.1 * std::inner_product(&q[at], &q[at] + width, &k[first + key * width], 0.));
    for (int i = 0; i < keys * width; ++i)
      expected[at + i % width] += weights[i / width] / sum * v[first + i];
  }
  const auto run = [&](int threads) {
    std::vector<float> out(q.size(), NAN);
    const auto by_head = [&](const float* first) {
      return Heads{first, keys, heads * keys * width, keys * width, width};
    };
    const Heads by_token{q.data(), queries, queries * heads * width, width, heads * width};
    attend(kernel,
           {by_token, by_head(k.data()), by_head(v.data()), images, heads, width, 0.1, out.data()},
           threads);
    return out;
  };
  const auto out = run(1);
  std::vector<float> activated(q.size());
  std::vector<double> exact;
  gelu(kernel, q.data(), q.size(), activated.data(), between(1, 3));
  for (const double x : q) exact.push_back(x / 2 * std::erfc(-x / std::sqrt(2)));
  return is_close(out, expected) && out == run(between(2, 5)) && is_close(activated, exact);
}

}  // namespace

int main(int, char** arguments) {
  auto all = kernels();
#ifdef WITH_WIDE
  all.emplace_back("wide", &wide_kernel);
#endif
  const int cases = std::atoi(arguments[1]);
  for (const auto& [name, kernel] : all) {
    int tiled = 0;
    for (int number = 0; number < cases; ++number) {
      generator.seed(number);
      if (!convolves_rightly(*kernel, number, tiled) ||
          (number % 10 == 0 && !scales_and_pools_rightly(*kernel)) ||
          (number % 5 == 0 && !attends_rightly(*kernel, number % 40 == 0))) {
        std::printf("case %d is wrong on %s\n", number, name.c_str());
        return 1;
      }
    }
    if (tiled >= cases / 10) std::printf("%s\n", name.c_str());
  }
}
