// Any convolution as one matrix product, whose rows are the windows of its pixels.
//
// The windows are read where they lie. Only to be scaled or padded are a block's rows of pixels
// copied, so a first layer never has a whole image of floats.
#include <utility>

#include "conv/blocks.h"

namespace pylatent::conv {
namespace {

int extent(const Window& window, int axis) {
  return (window.size[axis] - 1) * window.dilation[axis] + 1;
}

// For images that are `width` pixels wide.
Matrix matrix_of(const Layer& layer, int64_t width) {
  const auto& [size, stride, dilation, padding] = layer.window;
  const int together = dilation[1] == 1 ? size[1] : 1;
  std::vector<Segment> runs;
  for (int y = 0; y < size[0]; ++y)
    for (int x = 0; x < size[1]; x += together)
      runs.push_back(
          {(y * dilation[0] * width + x * dilation[1]) * layer.inputs, together * layer.inputs});
  return Matrix(layer.kernel, runs, layer.outputs);
}

class Direct {
 public:
  Direct(const Layer& layer, const float* packed, const Call& call)
      : layer_(layer),
        window_(layer.window),
        call_(call),
        input_(call.input),
        packed_(packed),
        pixels_(int64_t{call.out_size[0]} * call.out_size[1]),
        is_staged_(call.scalings.values || window_.padding != Sides{} ||
                   reach(0, call.out_size[0]) > input_.height ||
                   reach(1, call.out_size[1]) > input_.width),
        width_(is_staged_ ? reach(1, call.out_size[1]) : input_.width),
        period_(kPeriod * input_.channels),
        matrix_(matrix_of(layer, width_)) {}

  void run() const {
    const Blocks blocks(input_.count, pixels_, most_rows(), 1, call_.threads, call_.moments);
    const int64_t lines = (blocks.rows - 1) / call_.out_size[1] + 2,
                  images = std::min<int64_t>((blocks.rows - 1) / pixels_ + 2, input_.count);
    const int64_t staged = (lines * window_.stride[0] + images * extent(window_, 0)) * row_floats();
    run_blocks(layer_, call_, blocks, is_staged_ ? 3 * period_ + staged : 0,
               [&](const Task& task) { run(task); });
  }

 private:
  static constexpr int kMostRows = 1536, kCachedFloats = 48 << 10;
  // A scaling is repeated for this many pixels, which fill whole vectors with any channels.
  static constexpr int kPeriod = kLine;

  // How many padded pixels are under the windows of `count` outputs.
  int64_t reach(int axis, int64_t count) const {
    return (count - 1) * window_.stride[axis] + extent(window_, axis);
  }
  int64_t row_floats() const { return width_ * input_.channels; }

  int most_rows() const {
    const int cached = std::clamp(kCachedFloats / (layer_.inputs + layer_.outputs), 108, 384);
    // Whole rows of pixels are staged, so a block should use most of them.
    const int whole = call_.out_size[1] * (extent(window_, 0) > 1 ? 4 : 1);
    return std::min(std::max(cached, is_staged_ ? whole : 0), kMostRows);
  }

  // Calls visit(image, first, last) for each image's own numbers of the block's pixels.
  template <class Visit>
  void by_image(Rows rows, Visit visit) const {
    for (int64_t at = rows.first, end = at + rows.count; at < end;) {
      const int64_t image = at / pixels_, start = image * pixels_;
      const int64_t stop = std::min(end, start + pixels_);
      visit(image, at - start, stop - start);
      at = stop;
    }
  }

  // Copies padded rows from `top` on, and scales them.
  void stage(int64_t image, int64_t top, int64_t count, float* repeated, float* to) const {
    const int channels = input_.channels;
    const Scaling scaling{repeated, repeated + period_, repeated + 2 * period_,
                          call_.scalings.activation};
    if (const float* values = call_.scalings.values)
      for (int i = 0; i < 3 * kPeriod; ++i)
        std::copy_n(values + image * call_.scalings.image_stride + i / kPeriod * channels, channels,
                    repeated + i * channels);
    const int64_t left = std::min<int64_t>(window_.padding[1], width_) * channels;
    const int64_t inside = std::min(int64_t{input_.width} * channels, row_floats() - left);
    for (int64_t y = top - window_.padding[0]; count--; ++y, to += row_floats()) {
      const int64_t length = 0 <= y && y < input_.height ? inside : 0;
      const int64_t from = (image * input_.height + y) * input_.width * channels;
      std::fill_n(to, left, 0.f);
      std::fill(to + left + length, to + row_floats(), 0.f);
      for (int64_t at = 0; at < length; at += period_) {
        const int64_t some = std::min(period_, length - at);
        if (input_.bytes)
          layer_.kernel.scale_bytes(input_.bytes + from + at, scaling, some, to + left + at);
        else if (call_.scalings.values)
          layer_.kernel.scale_floats(input_.floats + from + at, scaling, some, to + left + at);
        else
          std::copy_n(input_.floats + from + at, some, to + left + at);
      }
    }
  }

  void add_spans(Rows rows, Range columns, Spans& spans) const {
    const int64_t across = call_.out_size[1], outputs = layer_.outputs;
    const int64_t pixel = input_.channels * (input_.bytes ? 1 : sizeof(float));
    const auto* start =
        input_.bytes ? input_.bytes : reinterpret_cast<const uint8_t*>(input_.floats);
    if (window_.size == Sides{1, 1} && window_.stride == Sides{1, 1} && !is_staged_) {
      spans.add(start + rows.first * pixel, rows.count * pixel);
    } else if (window_.stride[0] <= window_.size[0]) {
      by_image(rows, [&](int64_t image, int64_t first, int64_t last) {
        const int64_t top =
            std::max<int64_t>(first / across * window_.stride[0] - window_.padding[0], 0);
        const int64_t bottom = std::min<int64_t>(
            reach(0, (last - 1) / across + 1) - window_.padding[0], input_.height);
        spans.add(start + (image * input_.height + top) * input_.width * pixel,
                  (bottom - top) * input_.width * pixel);
      });
    }
    if (columns.last - columns.first < outputs) return;
    const int64_t first = rows.first * outputs, bytes = rows.count * outputs * sizeof(float);
    spans.add(call_.out + first, bytes);
    if (call_.shortcut && call_.shortcut != call_.out) spans.add(call_.shortcut + first, bytes);
  }

  void run(const Task& task) const {
    const int64_t across = call_.out_size[1], channels = input_.channels;
    const auto [down, right] = window_.stride;
    int64_t offsets[kMostRows], *offset = offsets, used = 3 * period_;
    by_image(task.rows, [&](int64_t image, int64_t first, int64_t last) {
      int64_t y = first / across, x = first % across;
      int64_t line = (image * input_.height + y * down) * row_floats();
      if (is_staged_) {
        const int64_t count = reach(0, (last - 1) / across - y + 1);
        stage(image, y * down, count, task.scratch, task.scratch + used);
        line = std::exchange(used, used + count * row_floats());
      }
      for (int64_t pixel = first; pixel < last; ++pixel) {
        *offset++ = line + x * right * channels;
        if (++x == across) x = 0, line += down * row_floats();
      }
    });
    Spans spans;
    add_spans(task.next, task.columns, spans);
    Lookahead ahead = spans.over(matrix_.steps(task.rows.count, task.columns));
    const int64_t first = task.rows.first * layer_.outputs;
    Product product{};
    product.values = is_staged_ ? task.scratch : input_.floats;
    product.offsets = offsets, product.rows = task.rows.count;
    product.weights = product.next_weights = packed_, product.columns = task.columns;
    product.out = call_.out + first, product.out_stride = layer_.outputs;
    product.bias = layer_.bias, product.addend = call_.shortcut ? call_.shortcut + first : nullptr;
    product.relu = call_.relu;
    matrix_.multiply(product, ahead);
    if (task.moments)
      add_pixels(layer_.kernel, product.out, product.rows, layer_.outputs, task.columns,
                 *task.moments);
  }

  const Layer& layer_;
  const Window& window_;
  const Call& call_;
  const Images& input_;
  const float* const packed_;
  const int64_t pixels_;  // of an image of output
  const bool is_staged_;
  const int64_t width_, period_;  // of the images that are multiplied, and of a repeated scaling
  const Matrix matrix_;
};

}  // namespace

Buffer pack_direct(const Layer& layer, int threads) {
  const Matrix matrix = matrix_of(layer, 0);
  const int width = layer.kernel.columns;
  const int64_t depth = int64_t{layer.window.size[0]} * layer.window.size[1] * layer.inputs;
  Buffer packed = zeros(matrix.size(), kLeastHugeWeights);
  share(ceil_div(layer.outputs, width), threads, [&](int64_t first, int64_t last) {
    for (int column = first * width; column < last * width; column += width)
      matrix.lay_out(column, [&](int term, int64_t at) {
        for (int i = 0; i < std::min(width, layer.outputs - column); ++i)
          packed[at + i] = layer.weights[(column + i) * depth + term];
      });
  });
  return packed;
}

void run_direct(const Layer& layer, const float* packed, const Call& call) {
  Direct(layer, packed, call).run();
}

}  // namespace pylatent::conv
