#include "common/neon.h"

#include "vae/kernel.h"

namespace pylatent::vae {

const Kernel neon_kernel = kernel_for<Neon>;

}  // namespace pylatent::vae
