#include "conv/kernel.h"
#include "wide.h"

namespace pylatent::conv {

extern const Kernel wide_kernel = kernel_for<Wide>;

}  // namespace pylatent::conv
