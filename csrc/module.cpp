// pylatent._cpu. It trusts its addresses: pylatent.kernels checks them first.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string_view>
#include <tuple>

#include "common/digest.h"
#include "common/threads.h"
#include "preprocess/cpu/preprocess.h"
#include "preprocess/draws.h"
#include "vae/encoder.h"

namespace py = pybind11;

namespace pylatent {
namespace {

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void preprocess_at(uintptr_t images, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                   std::string_view constants, uintptr_t boxes, uintptr_t shifts, uintptr_t flips,
                   uintptr_t out, int dtype, bool channels_last, int instruction_set, int threads) {
  const Call call{at<uint8_t>(images),
                  shape[0],
                  shape[1],
                  shape[2],
                  shape[3],
                  strides[0],
                  strides[1],
                  strides[2],
                  strides[3],
                  reinterpret_cast<const float*>(constants.data()),
                  at<int64_t>(boxes),
                  at<int64_t>(shifts),
                  at<uint8_t>(flips),
                  at<void>(out),
                  static_cast<DType>(dtype),
                  channels_last};
  cpu::preprocess(call, instruction_set, threads, cpu::Stores::by_size);
}

void draw_at(uintptr_t ids, int64_t count, uint64_t seed, uint64_t epoch, int64_t height,
             int64_t width, int64_t cutout, double probability, bool inside, int64_t crop_padding,
             uintptr_t boxes, uintptr_t shifts, uintptr_t flips) {
  draw({height, width, cutout, probability, inside, crop_padding}, seed, epoch, at<int64_t>(ids),
       count, at<int64_t>(boxes), at<int64_t>(shifts), at<uint8_t>(flips));
}

std::vector<std::string> encoder_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernel] : vae::kernels()) names.push_back(name);
  return names;
}

using Layers = std::vector<std::tuple<uintptr_t, uintptr_t, int>>;  // weight, bias, outputs

auto new_encoder(int size, int channels, int padding, const Layers& convolutions,
                 const Layers& linears, int instruction_set) {
  const auto read = [](const Layers& listed) {
    std::vector<vae::Layer> layers;
    for (const auto& [weight, bias, outputs] : listed)
      layers.push_back({at<float>(weight), at<float>(bias), outputs});
    return layers;
  };
  return std::make_unique<vae::Encoder>(
      vae::Architecture{size, channels, padding, read(convolutions), read(linears)},
      *vae::kernels().at(instruction_set).second);
}

void encode_at(vae::Encoder& encoder, uintptr_t images, int64_t count,
               std::array<int64_t, 4> strides, std::string_view constants, uintptr_t out,
               int threads) {
  encoder.encode(
      {at<uint8_t>(images), count, strides, reinterpret_cast<const float*>(constants.data())},
      at<float>(out), threads);
}

// Whether the iterables, one after another, yield exactly these objects.
bool yield_same(const py::list& iterables, const py::list& objects) {
  auto known = objects.begin();
  for (const py::handle iterable : iterables)
    for (const py::handle object : iterable)
      if (known == objects.end() || !object.is(*known++)) return false;
  return known == objects.end();
}

// NumPy's own `ctypes.data` would add a twentieth to the encoding of a single frame.
uintptr_t address_of(const py::array& array) { return reinterpret_cast<uintptr_t>(array.data()); }

double fma_loop(int64_t rounds) { return vae::kernels().at(0).second->fma_loop(rounds); }

}  // namespace

namespace conv {
void bind(py::module_& module);
}
namespace image {
void bind(py::module_& module);
}
namespace io {
void bind(py::module_& module);
}

PYBIND11_MODULE(_cpu, module) {
  conv::bind(module);
  image::bind(module);
  io::bind(module);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("preprocess", preprocess_at, py::call_guard<py::gil_scoped_release>());
  module.def("forked", is_forked);
  module.def("draw", draw_at);
  module.def("digest", digest, py::call_guard<py::gil_scoped_release>());
  module.def("address_of", address_of);
  module.def("yield_same", yield_same);
  module.def("encoder_sets", encoder_sets);
  module.def("fma_loop", fma_loop, py::call_guard<py::gil_scoped_release>());
  py::class_<vae::Encoder>(module, "Encoder")
      .def(py::init(&new_encoder))
      .def("encode", encode_at, py::call_guard<py::gil_scoped_release>())
      .def("multiplications", [](vae::Encoder& self) { return self.network.multiplications; });
}

}  // namespace pylatent
