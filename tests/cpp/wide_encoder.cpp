#include "vae/kernel.h"
#include "wide.h"

namespace pylatent::vae {

extern const Kernel wide_kernel = kernel_for<Wide>;

}  // namespace pylatent::vae
