// The image functions of pylatent._cpu. pylatent.images checks their arguments first.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <system_error>
#include <tuple>

#include "image/batch.h"
#include "image/resize/resize.h"

namespace py = pybind11;

namespace pylatent::image {
namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Int64s = py::array_t<int64_t, py::array::c_style>;
using RuleTuple = std::tuple<int64_t, int64_t, int64_t, int, int, double, bool, int>;
// Corners, or else ids; then the seed, the epoch and the range of areas for those.
using CropsTuple =
    std::tuple<std::optional<Int64s>, std::optional<Int64s>, uint64_t, uint64_t, double, double>;

Rule as_rule(const RuleTuple& given) {
  const auto [height, width, channels, fit, filter, fraction, is_bgr, order] = given;
  return {height, width, channels, Fit(fit), Filter(filter), fraction, is_bgr, PassOrder(order)};
}

Crops as_crops(const std::optional<CropsTuple>& given, int64_t count) {
  if (!given) return {};
  const auto& [corners, ids, seed, epoch, least, most] = *given;
  if (corners ? corners->size() != 4 * count : ids.value().size() != count)
    throw py::value_error("there must be one crop for each image");
  return {
      corners ? corners->data() : nullptr, ids ? ids->data() : nullptr, seed, epoch, least, most};
}

std::array<int64_t, 4> four(const py::ssize_t* sides) {
  return {sides[0], sides[1], sides[2], sides[3]};
}
std::array<int64_t, 4> four(const Box& box) { return {box.top, box.left, box.height, box.width}; }

Batch as_batch(const RuleTuple& rule, const std::optional<CropsTuple>& crops, Bytes& out,
               int64_t count, int instruction_set, int threads) {
  if (out.ndim() != 4 || out.shape(0) != count) throw py::value_error("out must be (N, H, W, C)");
  return {as_rule(rule),
          as_crops(crops, count),
          out.mutable_data(),
          four(out.shape()),
          *kernels().at(instruction_set).second,
          threads};
}

auto decode(const py::sequence& given, bool upright, const RuleTuple& rule,
            const std::optional<CropsTuple>& crops, Bytes out, int instruction_set, int threads) {
  const int64_t count = given.size();
  const Batch batch = as_batch(rule, crops, out, count, instruction_set, threads);
  std::vector<py::object> owners;
  std::vector<Item> items;
  for (py::object item : given) {
    const bool is_path = PyUnicode_Check(item.ptr());
    if (is_path) item = py::reinterpret_steal<py::object>(PyUnicode_EncodeFSDefault(item.ptr()));
    if (!item) PyErr_Clear();  // Python's reading will say what is wrong with the name
    const bool is_bytes = item && PyBytes_Check(item.ptr());
    items.push_back({is_bytes ? item.cast<std::string_view>() : "", is_path});
    owners.push_back(item);
  }
  Bytes statuses(count);
  Int64s shapes({count, int64_t{2}}), versions({count, int64_t{4}});
  std::fill_n(shapes.mutable_data(), shapes.size(), 0);
  std::fill_n(versions.mutable_data(), versions.size(), 0);
  const Results results{reinterpret_cast<Status*>(statuses.mutable_data()), shapes.mutable_data(),
                        reinterpret_cast<io::Version*>(versions.mutable_data())};
  for (int64_t done = 0; done < count;) {
    if (PyErr_CheckSignals()) throw py::error_already_set();
    const py::gil_scoped_release released;
    done = decode_images(items.data(), done, upright, batch, results);
  }
  return std::tuple(statuses, shapes, versions);
}

void fit(const py::array_t<uint8_t>& images, const RuleTuple& rule,
         const std::optional<CropsTuple>& crops, Bytes out, int instruction_set, int threads) {
  if (images.ndim() != 4) throw py::value_error("images must be (N, H, W, C)");
  const Batch batch = as_batch(rule, crops, out, images.shape(0), instruction_set, threads);
  const auto shape = four(images.shape()), strides = four(images.strides());
  const uint8_t* pixels = images.data();
  const py::gil_scoped_release released;
  if (!fit_images(pixels, shape, strides, batch))
    throw py::value_error("the images cannot be fitted to the shape of out");
}

auto steps(const RuleTuple& rule, int64_t rows, int64_t columns) {
  const Steps found = steps_for(as_rule(rule), rows, columns);
  return std::tuple(four(found.before), std::pair(found.height, found.width), four(found.after),
                    int(problem_of(found, rows, columns)));
}

auto crop_box(const CropsTuple& crops, int64_t rows, int64_t columns) {
  return four(as_crops(crops, 1).box(0, rows, columns));
}

std::vector<std::string> resize_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernel] : kernels()) names.push_back(name);
  return names;
}

}  // namespace

void bind(py::module_& module) {
  module.attr("MAX_PIXELS") = kMaxPixels;
  module.attr("MAX_FILE_BYTES") = kMaxFileBytes;
  module.attr("LIBJPEG_VERSION") = libjpeg_version();
  // The arrays are never converted: a copy of `out` would lose the result.
  const py::arg any, same = py::arg().noconvert();
  module.def("decode_images", decode, any, any, any, any, same, any, any);
  module.def("fit_images", fit, same, any, any, same, any, any);
  module.def("fit_steps", steps);
  module.def("crop_box", crop_box);
  module.def("resize_sets", resize_sets);
}

}  // namespace pylatent::image
