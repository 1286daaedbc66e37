// Fitting one image of bytes, to the same bytes as Pillow gives.
#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "image/resize/windows.h"

namespace pylatent::image {

// The instruction sets that this build has and this CPU runs, fastest first.
const std::vector<std::pair<std::string, const Kernel*>>& kernels();

// An image as it is stored, which gives its rows once, from the top down.
class Source {
 public:
  int64_t rows, columns;
  int channels;
  int orientation = 1;  // as in EXIF

  bool is_transposed() const { return orientation > 4; }
  // Prepares to read a region, and returns the one that it will give, which may be wider.
  virtual Box start(Box region) = 0;
  virtual void read(uint8_t* const* to, int count) = 0;
};

// An image in memory, with strides in bytes for its rows, columns and channels.
class ArraySource final : public Source {
 public:
  ArraySource(const uint8_t* pixels, std::array<int64_t, 3> shape, std::array<int64_t, 3> strides);
  Box start(Box region) override { return next_ = region; }
  void read(uint8_t* const* to, int count) override;

 private:
  const uint8_t* pixels_;
  std::array<int64_t, 3> strides_;
  Box next_;
};

// Holds the memory of one thread's work. Rows stream through it, so even a large photo stays in the
// core's cache. It works in the stored orientation, and turns only the small result.
class Resizer {
 public:
  explicit Resizer(const Kernel& kernel) : kernel_(kernel) {}

  // `steps` are for the upright image, and have no problem. The output is dense, with `channels`
  // the same as the source's, or 1 for 3, or 3 for 1.
  void fit(Source& source, const Rule& rule, const Steps& steps, int channels, uint8_t* out);

 private:
  struct Rows {
    uint8_t* first;
    int64_t stride;

    uint8_t* operator[](int64_t row) const { return first + row * stride; }
  };

  void fit_once(Source& source, const Rule& rule, const Steps& steps, int channels, uint8_t* out);
  static Rows rows_in(Scratch& scratch, int64_t count, int64_t size);
  Rows resize(Source& source, const Rule& rule, bool x_first, int channels);
  void along_x(const uint8_t** from, int count, int channels, uint8_t** to) const;

  const Kernel& kernel_;
  Windows x_, y_;
  Scratch strip_, ring_, middle_, result_, half_;
  std::vector<const uint8_t*> window_;
};

}  // namespace pylatent::image
