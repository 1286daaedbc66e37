// A 3x3 convolution of stride 1 or 2 by Winograd's method, on tiles of 4x4 outputs.
//
// A block of tiles goes to the points, is multiplied there, and comes back. Each point has a slot
// with a row for each tile. Its products overwrite the slot before it, which halves the memory.
#include "common/winograd.h"

#include "conv/blocks.h"

namespace pylatent::conv {
namespace {

constexpr int kMostPoints = 2 * kTile + 1;  // along a side
constexpr int kFilters = kTile + 2;         // along a side: at stride 2, four points share the last

Matrix matrix_of(const Layer& layer) {
  return Matrix(layer.kernel, {{0, layer.inputs}}, layer.outputs);
}

double weight_of(int stride, int filter, int tap) {
  if (stride == 1) return tap_weight(kTile + 1, 3, filter, tap);
  if (filter == kFilters - 1) return tap == 1;
  return tap == 1 ? 0 : tap_weight(kTile, 2, filter, tap / 2);
}

// An odd number of lines, so that rows that far apart fall in different sets of the cache.
int64_t spread(int64_t floats) { return (floats / kLine | 1) * kLine; }

class Tiled {
 public:
  Tiled(const Layer& layer, const float* packed, const Call& call)
      : layer_(layer),
        kernel_(layer.kernel),
        call_(call),
        input_(call.input),
        packed_(packed),
        matrix_(matrix_of(layer)),
        stride_(layer.window.stride[0]),
        points_((kTile - 1) * stride_ + 3),
        down_(ceil_div(call.out_size[0], kTile)),
        across_(ceil_div(call.out_size[1], kTile)),
        row_(spread(std::max(layer.inputs, layer.outputs))),
        blocks_(input_.count, down_ * across_, most_tiles(), kernel_.rows, call.threads,
                call.moments),
        slot_(spread(blocks_.rows * row_)),
        zeros_(row_) {
    for (int tile = 0; tile < blocks_.rows; ++tile) offsets_.push_back(tile * row_);
  }

  void run() const {
    const int64_t count = points_ * points_;
    run_blocks(layer_, call_, blocks_, (count + 1) * slot_ + count * row_, [&](const Task& task) {
      float* lines = task.scratch + (count + 1) * slot_;
      to_points(task.rows, task.scratch + slot_, lines);
      multiply(task);
      from_points(task, lines);
    });
  }

 private:
  struct Tile {
    int64_t image, y, x;  // of its first output
  };

  Tile tile(int64_t number) const {
    return {number / across_ / down_, number / across_ % down_ * kTile, number % across_ * kTile};
  }

  // Few weights come from a cache, and a small block stays in one. Many need more tiles to share
  // the cost of fetching them.
  int most_tiles() const {
    if (layer_.outputs <= 2 * kLine) return 12;  // too few columns to share between threads
    return int64_t{layer_.inputs} * layer_.outputs <= 256 * 256 ? 48 : 96;
  }

  // Neighbouring tiles overlap, and keep the columns that they share.
  void to_points(Rows rows, float* values, float* lines) const {
    const int step = kTile * stride_, channels = input_.channels;
    float* columns[kMostPoints];
    for (int x = 0; x < points_; ++x) columns[x] = lines + x * points_ * row_;
    for (int number = 0; number < rows.count; ++number, values += row_) {
      const auto [image, y, x] = tile(rows.first + number);
      const int64_t top = y * stride_ - layer_.window.padding[0],
                    left = x * stride_ - layer_.window.padding[1];
      const Scaling scaling = call_.scalings.of(image, channels);
      const float* from[kMostPoints];
      const bool follows = number > 0 && x > 0;
      if (follows) std::swap_ranges(columns + step, columns + points_, columns);
      for (int j = follows ? points_ - step : 0; j < points_; ++j) {
        for (int i = 0; i < points_; ++i) {
          const bool is_inside =
              0 <= top + i && top + i < input_.height && 0 <= left + j && left + j < input_.width;
          const int64_t pixel = (image * input_.height + top + i) * input_.width + left + j;
          from[i] = is_inside ? input_.floats + pixel * channels : zeros_.data();
          if (!is_inside || !call_.scalings.values) continue;
          kernel_.scale_floats(from[i], scaling, channels, columns[j] + i * row_);
          from[i] = columns[j] + i * row_;
        }
        kernel_.to_points(stride_, from, columns[j], row_, channels);
      }
      for (int i = 0; i < points_; ++i) {
        for (int j = 0; j < points_; ++j) from[j] = columns[j] + i * row_;
        kernel_.to_points(stride_, from, values + i * points_ * slot_, slot_, channels);
      }
    }
  }

  void add_input_spans(Rows rows, Spans& spans) const {
    const int64_t channels = input_.channels;
    for (int64_t at = rows.first, end = at + rows.count, count; at < end; at += count) {
      const auto [image, y, x] = tile(at);
      count = std::min(end - at, across_ - x / kTile);
      const int64_t top = y * stride_ - layer_.window.padding[0],
                    start = x * stride_ - layer_.window.padding[1];
      const int64_t left = std::max<int64_t>(start, 0),
                    right = std::min<int64_t>(start + (count - 1) * kTile * stride_ + points_,
                                              input_.width);
      for (int64_t i = std::max<int64_t>(top, 0); i < top + points_ && i < input_.height; ++i)
        spans.add(input_.floats + ((image * input_.height + i) * input_.width + left) * channels,
                  (right - left) * channels * sizeof(float));
    }
  }

  void add_output_spans(Rows rows, Range columns, Spans& spans) const {
    const int64_t outputs = layer_.outputs;
    const auto [height, width] = call_.out_size;
    if (columns.last - columns.first < outputs) return;
    for (int64_t at = rows.first, end = at + rows.count, count; at < end; at += count) {
      const auto [image, y, x] = tile(at);
      count = std::min(end - at, across_ - x / kTile);
      const int64_t bytes = std::min(count * kTile, width - x) * outputs * sizeof(float);
      for (int64_t i = y; i < y + kTile && i < height; ++i) {
        const int64_t first = ((image * height + i) * width + x) * outputs;
        spans.add(call_.out + first, bytes);
        if (call_.shortcut && call_.shortcut != call_.out) spans.add(call_.shortcut + first, bytes);
      }
    }
  }

  void multiply(const Task& task) const {
    const int count = points_ * points_;
    Spans spans;
    add_input_spans(task.next, spans);
    add_output_spans(task.rows, task.columns, spans);
    Lookahead ahead = spans.over(count * matrix_.steps(task.rows.count, task.columns));
    const auto weights = [&](int point) {
      const int y = std::min(point / points_, kFilters - 1),
                x = std::min(point % points_, kFilters - 1);
      return packed_ + (y * kFilters + x) * matrix_.size();
    };
    Product product{};
    product.offsets = offsets_.data(), product.rows = task.rows.count;
    product.columns = task.columns, product.out_stride = row_;
    for (int point = 0; point < count; ++point) {
      product.out = task.scratch + point * slot_, product.values = product.out + slot_;
      product.weights = weights(point), product.next_weights = weights((point + 1) % count);
      matrix_.multiply(product, ahead);
    }
  }

  void from_points(const Task& task, float* lines) const {
    const auto [height, width] = call_.out_size;
    float* discarded = lines + kTile * points_ * row_;
    for (int number = 0; number < task.rows.count; ++number) {
      const auto [image, y, x] = tile(task.rows.first + number);
      for (int j = 0; j < points_; ++j)
        kernel_.from_points(stride_, task.scratch + j * slot_ + number * row_, points_ * slot_,
                            lines + j * row_, points_ * row_, task.columns);
      const float* written[kTile * kTile];
      int count = 0;
      for (int i = 0; i < kTile && y + i < height; ++i) {
        TileRow row{{}, {}, layer_.bias, call_.relu};
        for (int j = 0; j < kTile; ++j) {
          const int64_t at = ((image * height + y + i) * width + x + j) * layer_.outputs;
          const bool is_inside = x + j < width;
          row.out[j] = is_inside ? call_.out + at : discarded;
          row.addend[j] = is_inside && call_.shortcut ? call_.shortcut + at : zeros_.data();
          if (is_inside) written[count++] = row.out[j];
        }
        kernel_.finish_row(stride_, lines + i * points_ * row_, row_, row, task.columns);
      }
      if (task.moments) kernel_.add_moments(written, count, task.columns, *task.moments);
    }
  }

  const Layer& layer_;
  const Kernel& kernel_;
  const Call& call_;
  const Images& input_;
  const float* const packed_;
  const Matrix matrix_;
  const int stride_, points_;    // `points_` is along a side, and so many pixels are read
  const int64_t down_, across_;  // tiles
  const int64_t row_;            // from one tile to the next in a slot
  const Blocks blocks_;
  const int64_t slot_;
  const std::vector<float> zeros_;
  std::vector<int64_t> offsets_;
};

}  // namespace

Buffer pack_winograd(const Layer& layer, int threads) {
  const Matrix matrix = matrix_of(layer);
  const int width = layer.kernel.columns;
  double of_tap[kFilters][3];
  for (int i = 0; i < 3 * kFilters; ++i)
    of_tap[i / 3][i % 3] = weight_of(layer.window.stride[0], i / 3, i % 3);
  Buffer packed = zeros(kFilters * kFilters * matrix.size(), kLeastHugeWeights);
  const auto pack_line = [&](int column, int input, float* to) {
    double taps[3][3][kLine], rows[3][kLine];
    for (int i = 0; i < kLine; ++i)
      for (int tap = 0; tap < 9; ++tap)
        taps[tap / 3][tap % 3][i] =
            layer.weights[((column + i) * int64_t{9} + tap) * layer.inputs + input];
    for (const auto& [a, b, c] : of_tap) {
      for (int x = 0; x < 3; ++x)
        for (int i = 0; i < kLine; ++i)
          rows[x][i] = a * taps[0][x][i] + b * taps[1][x][i] + c * taps[2][x][i];
      for (const auto& [d, e, f] : of_tap) {
        for (int i = 0; i < kLine; ++i) to[i] = d * rows[0][i] + e * rows[1][i] + f * rows[2][i];
        to += matrix.size();
      }
    }
  };
  share(layer.outputs / kLine, threads, [&](int64_t first, int64_t last) {
    for (int column = first * kLine; column < last * kLine; column += kLine)
      matrix.lay_out(column - column % width, [&](int input, int64_t at) {
        pack_line(column, input, packed.get() + at + column % width);
      });
  });
  return packed;
}

void run_winograd(const Layer& layer, const float* packed, const Call& call) {
  Tiled(layer, packed, call).run();
}

}  // namespace pylatent::conv
