// pylatent._jpeg. It is a module of its own, so that the rest imports where libjpeg is missing.
#include "image/arguments.h"
#include "image/jpeg/decode.h"
#include "image/jpeg/jpeg.h"

namespace pylatent::image {
namespace {

// Empty for anything but bytes and a contiguous view.
std::string_view bytes_of(PyObject* item) {
  if (PyBytes_Check(item)) return {PyBytes_AS_STRING(item), size_t(PyBytes_GET_SIZE(item))};
  if (!PyMemoryView_Check(item)) return "";
  const Py_buffer* view = PyMemoryView_GET_BUFFER(item);
  if (!PyBuffer_IsContiguous(view, 'C')) return "";
  return {static_cast<const char*>(view->buf), size_t(view->len)};
}

// With `extents`, the images are those parts of the bytes `given`.
auto decode(const py::sequence& given, const std::optional<Int64s>& extents, bool upright,
            const RuleTuple& rule, const std::optional<CropsTuple>& crops, Bytes out,
            int instruction_set, int threads, const py::function& check_cancelled) {
  const int64_t count = extents ? extents->shape(0) : given.size();
  const Batch batch = as_batch(rule, crops, out, count, instruction_set, threads);
  std::vector<py::object> owners;
  std::vector<Item> items;
  for (int64_t at = 0; at < count; ++at) {
    if (extents) {
      items.push_back(
          {bytes_of(given.ptr()).substr(extents->at(at, 0), extents->at(at, 1)), false});
      continue;
    }
    py::object item = given[at];
    const bool is_path = PyUnicode_Check(item.ptr());
    if (is_path) item = py::reinterpret_steal<py::object>(PyUnicode_EncodeFSDefault(item.ptr()));
    if (!item) PyErr_Clear();  // Python's reading will say what is wrong with the name
    items.push_back({item ? bytes_of(item.ptr()) : "", is_path});
    owners.push_back(item);
  }
  Bytes statuses(count);
  Int64s shapes({count, int64_t{4}}), versions({count, int64_t{4}});
  std::fill_n(shapes.mutable_data(), shapes.size(), 0);
  std::fill_n(versions.mutable_data(), versions.size(), 0);
  const Results results{reinterpret_cast<Status*>(statuses.mutable_data()), shapes.mutable_data(),
                        reinterpret_cast<io::Version*>(versions.mutable_data())};
  for (int64_t done = 0; done < count;) {
    if (PyErr_CheckSignals()) throw py::error_already_set();
    check_cancelled();
    const py::gil_scoped_release released;
    done = decode_images(items.data(), done, upright, batch, results);
  }
  return std::tuple(statuses, shapes, versions);
}

}  // namespace

PYBIND11_MODULE(_jpeg, module) {
  module.attr("LIBJPEG_VERSION") = PYBIND11_TOSTRING(LIBJPEG_TURBO_VERSION);
  const py::arg any, same = py::arg().noconvert();  // a copy of `out` would lose the result
  module.def("decode_images", decode, any, any, any, any, any, same, any, any, any);
}

}  // namespace pylatent::image
