#pragma once

#include <cstdint>

namespace pylatent::image {

// What became of one image. pylatent/images/batch.py has the same numbers.
enum class Status : uint8_t {
  done,
  for_pillow,  // not a plain JPEG, or not one that can be fitted: Python decodes it, or says why
               // not
  truncated,
  corrupt,
};

}  // namespace pylatent::image
