// The classes of pylatent._cpu that read rows of a local store. pylatent/store/native.py uses them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "io/shard_files.h"

namespace pylatent::io {

namespace py = pybind11;

// Hidden, as pybind11's own types are.
namespace {

using Int64s = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;
using Bytes = py::array_t<uint8_t, py::array::c_style | py::array::forcecast>;
using EntryText = std::pair<std::string, std::string>;  // as `ShardArray` takes it

// The GIL guards the tables, which are filled as rows are read.
struct StoreFiles {
  StoreFiles(std::vector<std::string> folders, Int64s piece_starts, Int64s piece_shard,
             Int64s piece_row_in_shard, Bytes name_bytes, Int64s name_offsets)
      : arrays{piece_starts, piece_shard, piece_row_in_shard, name_bytes, name_offsets},
        files(std::move(folders),
              {reinterpret_cast<const char*>(name_bytes.data()), size_t(name_bytes.size())},
              name_offsets.data(), std::max<int64_t>(name_offsets.size() - 1, 0)),
        map(piece_starts.data(), piece_shard.data(), piece_row_in_shard.data(),
            std::max<int64_t>(
                std::min({piece_starts.size() - 1, piece_shard.size(), piece_row_in_shard.size()}),
                0),
            files.count()) {}

  const std::vector<py::object> arrays;  // whose memory the others view
  ShardFiles files;
  RowMap map;
};

// A column of numbers. Or one whose `values` are offsets into `items`: each row is then a text, or
// if there is an `item_dtype` a flat array.
class StoreColumn {
 public:
  StoreColumn(StoreFiles& store, py::dtype dtype, std::vector<py::ssize_t> row_shape,
              EntryText values, int64_t row_bytes, std::optional<EntryText> items,
              std::optional<py::dtype> item_dtype)
      : store_(store),
        dtype_(dtype),
        item_dtype_(item_dtype),
        row_shape_(std::move(row_shape)),
        values_(store.files, values.first, values.second, row_bytes) {
    if (items)
      items_.emplace(store.files, items->first, items->second,
                     item_dtype ? item_dtype->itemsize() : 1);
  }

  // Takes an integer, or a list or an array of them. Returns None if Python is to read the rows.
  py::object take(py::handle key) {
    if (PyLong_CheckExact(key.ptr()) || PyObject_TypeCheck(key.ptr(), integer_type())) {
      const int64_t row = PyNumber_AsSsize_t(key.ptr(), nullptr);
      return read(&row, 1, {});
    }
    if (PyList_CheckExact(key.ptr())) {
      std::vector<int64_t> rows;
      rows.reserve(PyList_GET_SIZE(key.ptr()));
      for (const py::handle item : py::reinterpret_borrow<py::list>(key)) {
        if (!PyLong_CheckExact(item.ptr())) return py::none();
        rows.push_back(PyNumber_AsSsize_t(item.ptr(), nullptr));
      }
      return read(rows.data(), rows.size(), {py::ssize_t(rows.size())});
    }
    if (!py::isinstance<py::array>(key)) return py::none();
    const auto array = py::reinterpret_borrow<py::array>(key);
    if (array.dtype().kind() != 'i') return py::none();
    const Int64s rows = array;
    return read(rows.data(), rows.size(), {rows.shape(), rows.shape() + rows.ndim()});
  }

 private:
  PyTypeObject* integer_type() const { return reinterpret_cast<PyTypeObject*>(integer_.ptr()); }

  py::object read(const int64_t* rows, int64_t count, std::vector<py::ssize_t> shape) {
    const int64_t length = store_.map.rows();
    std::vector<Extent> extents;
    std::vector<int64_t> shards;
    extents.reserve(std::min<int64_t>(count, 4096));
    for (int64_t at = 0; at < count; ++at) {
      const int64_t row = rows[at] < 0 ? rows[at] + length : rows[at];
      if (row < 0 || row >= length) return py::none();
      const Place place = store_.map.find(row);
      if (!values_.add(place, items_ ? 2 : 1, extents)) return py::none();
      if (items_) shards.push_back(place.shard);
    }
    shape.insert(shape.end(), row_shape_.begin(), row_shape_.end());
    py::array values(dtype_, std::move(shape));
    const bool is_read = items_ ? read_items(extents, shards, values.mutable_data())
                                : copy(extents, values.nbytes(), values.mutable_data());
    return is_read ? py::object(std::move(values)) : py::none();
  }

  bool read_items(std::vector<Extent>& extents, const std::vector<int64_t>& shards, void* to) {
    std::vector<int64_t> offsets(2 * shards.size());
    if (!copy(extents, 8 * offsets.size(), offsets.data())) return false;
    if (item_dtype_) return read_arrays(offsets, shards, static_cast<PyObject**>(to));
    extents.clear();
    int64_t size = 0;
    for (size_t at = 0; at < shards.size(); ++at) {
      const int64_t start = offsets[2 * at], stop = offsets[2 * at + 1];
      if (start < 0 || stop < start || !items_->add({shards[at], start}, stop - start, extents))
        return false;
      size += stop - start;
    }
    std::string bytes(size, '\0');
    if (!copy(extents, size, bytes.data())) return false;
    const char* from = bytes.data();
    for (size_t at = 0; at < shards.size(); ++at) {
      const int64_t length = offsets[2 * at + 1] - offsets[2 * at];
      PyObject* text = PyUnicode_DecodeUTF8(from, length, "surrogateescape");
      if (!text) throw py::error_already_set();
      Py_XSETREF(static_cast<PyObject**>(to)[at], text);
      from += length;
    }
    return true;
  }

  bool read_arrays(const std::vector<int64_t>& offsets, const std::vector<int64_t>& shards,
                   PyObject** to) {
    std::vector<Extent> extents;
    int64_t size = 0;
    for (size_t at = 0; at < shards.size(); ++at) {
      const int64_t start = offsets[2 * at], stop = offsets[2 * at + 1];
      std::vector<Extent> extent;
      if (start < 0 || stop < start || !items_->add({shards[at], start}, stop - start, extent))
        return false;
      py::array row(*item_dtype_, std::vector<py::ssize_t>{stop - start});
      extents.emplace_back(extent[0]).to = static_cast<char*>(row.mutable_data());
      size += row.nbytes();
      Py_XSETREF(to[at], row.release().ptr());
    }
    return copy(extents, size, nullptr);
  }

  bool copy(const std::vector<Extent>& extents, int64_t size, void* to) const {
    // For less, getting the GIL back could take far longer than the copy.
    std::optional<py::gil_scoped_release> released;
    if (size > 1 << 16) released.emplace();
    return store_.files.copy(extents, static_cast<char*>(to));
  }

  StoreFiles& store_;
  const py::object integer_ = py::module_::import("numpy").attr("integer");
  const py::dtype dtype_;
  const std::optional<py::dtype> item_dtype_;
  const std::vector<py::ssize_t> row_shape_;
  ShardArray values_;
  std::optional<ShardArray> items_;
};

void bind_store(py::module_& module) {
  py::class_<StoreFiles>(module, "StoreFiles")
      .def(py::init<std::vector<std::string>, Int64s, Int64s, Int64s, Bytes, Int64s>());
  py::class_<StoreColumn>(module, "StoreColumn")
      .def(py::init<StoreFiles&, py::dtype, std::vector<py::ssize_t>, EntryText, int64_t,
                    std::optional<EntryText>, std::optional<py::dtype>>(),
           py::keep_alive<1, 2>())
      .def("take", &StoreColumn::take);
  module.def("set_spare_maps", [](int64_t count) { return spare_maps().exchange(count); });
  module.def("set_spare_bytes", [](int64_t count) { return spare_bytes.exchange(count); });
}

}  // namespace
}  // namespace pylatent::io
