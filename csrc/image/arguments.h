// From Python's arguments to a Batch. pylatent.images checks them first.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "image/batch.h"

namespace py = pybind11;

namespace pylatent::image {

using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Int64s = py::array_t<int64_t, py::array::c_style>;
using BucketsTuple = std::tuple<int64_t, int64_t, int64_t, bool>;
using RuleTuple = std::tuple<int64_t, int64_t, int64_t, int, int, double, bool, int, BucketsTuple>;
// Corners, or else ids; then the seed, the epoch and the range of areas for those.
using CropsTuple =
    std::tuple<std::optional<Int64s>, std::optional<Int64s>, uint64_t, uint64_t, double, double>;

inline Rule as_rule(const RuleTuple& given) {
  const auto [height, width, channels, fit, filter, fraction, is_bgr, order, buckets] = given;
  const auto [step, min_side, max_side, upscale] = buckets;
  return {height,
          width,
          channels,
          Fit(fit),
          Filter(filter),
          fraction,
          is_bgr,
          PassOrder(order),
          {step, min_side, max_side, upscale}};
}

inline Crops as_crops(const std::optional<CropsTuple>& given, int64_t count) {
  if (!given) return {};
  const auto& [corners, ids, seed, epoch, least, most] = *given;
  if (corners ? corners->size() != 4 * count : ids.value().size() != count)
    throw py::value_error("there must be one crop for each image");
  return {
      corners ? corners->data() : nullptr, ids ? ids->data() : nullptr, seed, epoch, least, most};
}

inline std::array<int64_t, 4> four(const py::ssize_t* sides) {
  return {sides[0], sides[1], sides[2], sides[3]};
}
inline std::array<int64_t, 4> four(const Box& box) {
  return {box.top, box.left, box.height, box.width};
}

inline Batch as_batch(const RuleTuple& rule, const std::optional<CropsTuple>& crops, Bytes& out,
                      int64_t count, int instruction_set, int threads) {
  if (out.ndim() != 4 || out.shape(0) != count) throw py::value_error("out must be (N, H, W, C)");
  return {as_rule(rule),
          as_crops(crops, count),
          out.mutable_data(),
          four(out.shape()),
          *kernels().at(instruction_set).second,
          threads};
}

}  // namespace pylatent::image
