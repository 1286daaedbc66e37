#include "common/avx2.h"

#include "conv/kernel.h"

namespace pylatent::conv {

const Kernel avx2_kernel = kernel_for<Avx2>;

}  // namespace pylatent::conv
