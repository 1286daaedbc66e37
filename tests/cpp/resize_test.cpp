// Each instruction set's resize against the portable one, which Python's tests compare with Pillow.

#include <cstdio>
#include <cstdlib>
#include <random>

#include "image/batch.h"

namespace pylatent::image {
extern const Kernel emulated_avx512_kernel;
}

using namespace pylatent::image;

int main(int, char** arguments) {
  auto sets = kernels();
#ifdef WITH_EMULATED_AVX512
  sets.emplace_back("emulated-avx512", &emulated_avx512_kernel);
#endif
  std::mt19937 random;
  const auto below = [&](int bound) { return int64_t(random() % bound); };
  for (int trial = 0; trial < std::atoi(arguments[1]); ++trial) {
    const auto side = [&] { return 1 + below(trial % 3 ? 90 : 6); };
    const int64_t rows = side(), columns = side(), channels = 1 + below(5);
    const int64_t wanted = channels == 1 || channels == 3 ? 1 + 2 * below(2) : channels;
    Rule rule{side(),           side(),
              wanted,           Fit(below(3)),
              Filter(below(6)), 1.0 / (1 + below(2)),
              below(2) == 1,    PassOrder(below(3))};
    if (trial % 8 == 7) rule.fit = Fit::adm, rule.height = rule.width = 1 + below(12);
    // Of their exact sizes, so that a sanitizer sees any access past the end.
    std::vector<uint8_t> pixels(rows * columns * channels);
    for (uint8_t& value : pixels) value = trial % 2 ? below(256) : 255 * below(2);
    const auto fit = [&](const Kernel& kernel) {
      std::vector<uint8_t> out(rule.height * rule.width * wanted);
      const Batch batch{rule, {}, out.data(), {1, rule.height, rule.width, wanted}, kernel, 1};
      if (!fit_images(pixels.data(), {1, rows, columns, channels},
                      {0, columns * channels, channels, 1}, batch))
        out.clear();
      return out;
    };
    const std::vector<uint8_t> expected = fit(portable_kernel);
    // Rounding may leave a side one pixel short, but only for a target that is not square.
    if (expected.empty() && rule.fit != Fit::resize_crop)
      return std::printf("trial %d was refused\n", trial);
    for (const auto& [name, kernel] : sets)
      if (fit(*kernel) != expected)
        return std::printf("%s differs in trial %d\n", name.c_str(), trial);
  }
  for (const auto& [name, kernel] : sets) std::puts(name.c_str());
}
