// The file functions of pylatent._cpu. They read without the GIL, and raise OSError.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <system_error>

#include "io/file.h"
#include "io/folder.h"
#include "io/store_module.h"
#include "io/tar.h"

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

// Reads ranges, each an offset and a size, into one buffer. Returns that, and their extents in it.
auto read_ranges(int descriptor, const py::array_t<int64_t>& extents) {
  const auto ranges = extents.unchecked<2>();
  py::array_t<int64_t> found({ranges.shape(0), py::ssize_t{2}});
  auto parts = found.mutable_unchecked<2>();
  int64_t size = 0;
  for (int64_t at = 0; at < ranges.shape(0); size += ranges(at++, 1)) parts(at, 0) = size;
  const py::bytes all(nullptr, size);
  without_gil([&] {
    for (int64_t at = 0; at < ranges.shape(0); ++at)
      parts(at, 1) =
          read_range(descriptor, ranges(at, 0), ranges(at, 1), memory_of(all) + parts(at, 0));
  });
  return std::pair(all, found);
}

auto folder_names(const std::string& path) {
  const FolderNames names = without_gil([&] { return list_folder(path.c_str()); });
  return std::pair(py::bytes(names.all), py::bytes(names.unusual));
}

py::bytes sorted_names(std::string_view names) {
  return without_gil([&] { return naturally_sorted(names); });
}

// `source` is a descriptor, or a function from an offset to the bytes there.
auto tar_files(const py::object& source, int64_t offset, int64_t most, int64_t head_bytes,
               std::vector<std::string> stop_suffixes, bool is_utf8) {
  const TarLimits limits{most, head_bytes, std::move(stop_suffixes), is_utf8};
  const int descriptor = py::isinstance<py::int_>(source) ? source.cast<int>() : -1;
  const auto from_file = [&](int64_t at, uint8_t* to) {
    return read_range(descriptor, at, kTarWindow, to);
  };
  const auto from_function = [&](int64_t at, uint8_t* to) {
    return source(at).cast<std::string>().copy(reinterpret_cast<char*>(to), kTarWindow);
  };
  const TarFiles files =
      descriptor < 0 ? list_tar_files(from_function, offset, limits)
                     : without_gil([&] { return list_tar_files(from_file, offset, limits); });
  const py::bytes extents(reinterpret_cast<const char*>(files.extents.data()),
                          files.extents.size() * sizeof(int64_t));
  return std::tuple(py::bytes(files.names), extents,
                    std::vector<py::bytes>(files.heads.begin(), files.heads.end()), files.end);
}

}  // namespace

void bind(py::module_& module) {
  module.def("read_file", read_file);
  module.def("read_ranges", read_ranges);
  module.def("list_folder", folder_names);
  module.def("naturally_sorted", sorted_names);
  module.def("list_tar_files", tar_files);
  module.attr("TAR_WINDOW") = kTarWindow;
  bind_store(module);
}

}  // namespace pylatent::io
