// What the float kernels count in.
#pragma once

namespace pylatent {

constexpr int kLine = 16;  // floats in a cache line

struct Range {
  int first, last;
};

}  // namespace pylatent
