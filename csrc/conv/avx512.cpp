#include "common/avx512.h"

#include "conv/kernel.h"

namespace pylatent::conv {

const Kernel avx512_kernel = kernel_for<Avx512>;

}  // namespace pylatent::conv
