// The image functions of pylatent._cpu.
#include "image/arguments.h"

namespace pylatent::image {
namespace {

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
                    found.halvings, int(problem_of(found, rows, columns)));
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
  // The arrays are never converted: a copy of `out` would lose the result.
  const py::arg any, same = py::arg().noconvert();
  module.def("fit_images", fit, same, any, any, same, any, any);
  module.def("fit_steps", steps);
  module.def("crop_box", crop_box);
  module.def("resize_sets", resize_sets);
}

}  // namespace pylatent::image
