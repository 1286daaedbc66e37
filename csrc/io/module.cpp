// The file functions of pylatent._cpu. They read without the GIL, and raise OSError.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <system_error>

#include "io/file.h"
#include "io/store_module.h"

namespace py = pybind11;

namespace pylatent::io {
namespace {

template <class Call>
auto without_gil(Call call) try {
  const py::gil_scoped_release released;
  return call();
} catch (const std::system_error& error) {
  errno = error.code().value();
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

uint8_t* memory_of(const py::bytes& bytes) {
  return reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
}

auto read_file(const std::string& path, int64_t max_bytes) {
  if (path.find('\0') != path.npos) throw py::value_error("embedded null byte");
  std::optional<File> file;
  without_gil([&] { file.emplace(path.c_str(), max_bytes); });
  const py::bytes bytes(nullptr, file->size());
  const Version found = without_gil([&] { return file->read(memory_of(bytes)); });
  return std::pair(bytes,
                   std::tuple(found.size, found.mtime_ns, found.ctime_inode, found.content_hash));
}

// Each range is an offset and a size. One that the file ends in gives fewer bytes.
auto read_ranges(int descriptor, const std::vector<std::pair<int64_t, int64_t>>& ranges) {
  std::vector<py::bytes> parts;
  std::vector<int64_t> sizes;
  for (const auto& [offset, size] : ranges) parts.emplace_back(nullptr, size);
  without_gil([&] {
    for (const auto& [offset, size] : ranges)
      sizes.push_back(read_range(descriptor, offset, size, memory_of(parts[sizes.size()])));
  });
  for (size_t at = 0; at < parts.size(); ++at)
    if (sizes[at] < ranges[at].second)
      parts[at] = py::bytes(PyBytes_AS_STRING(parts[at].ptr()), sizes[at]);
  return parts;
}

}  // namespace

void bind(py::module_& module) {
  module.def("read_file", read_file);
  module.def("read_ranges", read_ranges);
  bind_store(module);
}

}  // namespace pylatent::io
