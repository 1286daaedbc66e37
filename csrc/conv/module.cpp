// The operators in pylatent._cpu. They trust their addresses: pylatent.models checks the tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "conv/operators.h"

namespace py = pybind11;

namespace pylatent::conv {
namespace {

using Shape = std::array<int, 4>;                              // images, height, width, channels
using WindowArgument = std::array<Sides, 4>;                   // as `Window`
using ScalingsArgument = std::tuple<uintptr_t, int64_t, int>;  // as `Scalings`
using HeadsArgument = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>;  // as `Heads`

template <class T = float>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

const Kernel& kernel_of(int instruction_set) {
  static const auto all = kernels();
  return *all.at(instruction_set).second;
}

Images images_at(uintptr_t address, Shape shape, bool is_bytes = false) {
  return {at(is_bytes ? 0 : address),
          at<uint8_t>(is_bytes ? address : 0),
          shape[0],
          shape[1],
          shape[2],
          shape[3]};
}

Window window_of(const WindowArgument& sides) { return {sides[0], sides[1], sides[2], sides[3]}; }

Scalings scalings_of(const ScalingsArgument& given) {
  const auto [address, image_stride, activation] = given;
  return {at(address), image_stride, Activation(activation)};
}

Heads heads_of(const HeadsArgument& given) {
  const auto [address, tokens, image_step, head_step, token_step] = given;
  return {at(address), tokens, image_step, head_step, token_step};
}

}  // namespace

void bind(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Convolution>(module, "Convolution")
      .def(py::init([](int inputs, int outputs, WindowArgument window, uintptr_t weights,
                       uintptr_t bias, int instruction_set) {
        return new Convolution({kernel_of(instruction_set), inputs, outputs, window_of(window),
                                at(weights), at(bias)});
      }))
      .def(
          "run",
          [](const Convolution& self, uintptr_t input, Shape shape, bool is_bytes,
             ScalingsArgument scalings, Sides out_size, uintptr_t out, uintptr_t shortcut,
             bool relu, uintptr_t moments, int threads) {
            self({images_at(input, shape, is_bytes), scalings_of(scalings), out_size, at(out),
                  at(shortcut), relu, at<double>(moments), threads});
          },
          without_gil);
  module.def(
      "find_moments",
      [](uintptr_t input, Shape shape, uintptr_t moments, int instruction_set, int threads) {
        find_moments(kernel_of(instruction_set), images_at(input, shape), at<double>(moments),
                     threads);
      },
      without_gil);
  module.def("group_scalings", [](uintptr_t moments, int images, int channels, int groups,
                                  double epsilon, uintptr_t weight, uintptr_t bias, uintptr_t out) {
    group_scalings(at<double>(moments), images, channels, groups, epsilon, at(weight), at(bias),
                   at(out));
  });
  module.def(
      "apply_scalings",
      [](uintptr_t input, Shape shape, ScalingsArgument scalings, uintptr_t out,
         int instruction_set, int threads) {
        apply_scalings(kernel_of(instruction_set), images_at(input, shape), scalings_of(scalings),
                       at(out), threads);
      },
      without_gil);
  module.def(
      "max_pool",
      [](uintptr_t input, Shape shape, WindowArgument window, Sides out_size, uintptr_t out,
         int instruction_set, int threads) {
        max_pool(kernel_of(instruction_set), images_at(input, shape), window_of(window), out_size,
                 at(out), threads);
      },
      without_gil);
  module.def(
      "gelu",
      [](uintptr_t values, int64_t count, uintptr_t out, int instruction_set, int threads) {
        gelu(kernel_of(instruction_set), at(values), count, at(out), threads);
      },
      without_gil);
  module.def(
      "attend",
      [](HeadsArgument queries, HeadsArgument keys, HeadsArgument values, std::array<int, 3> shape,
         double scale, uintptr_t out, int instruction_set, int threads) {
        attend(kernel_of(instruction_set),
               {heads_of(queries), heads_of(keys), heads_of(values), shape[0], shape[1], shape[2],
                scale, at(out)},
               threads);
      },
      without_gil);
}

}  // namespace pylatent::conv
