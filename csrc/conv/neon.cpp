#include "common/neon.h"

#include "conv/kernel.h"

namespace pylatent::conv {

const Kernel neon_kernel = kernel_for<Neon>;

}  // namespace pylatent::conv
