#include "preprocess/cpu/kernel.h"

namespace pylatent::cpu {

void portable_kernel(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  run<Scalar>(plan, first, last, staging);
}

}  // namespace pylatent::cpu
