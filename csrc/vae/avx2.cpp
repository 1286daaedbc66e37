#include "common/avx2.h"

#include "vae/kernel.h"

namespace pylatent::vae {

const Kernel avx2_kernel = kernel_for<Avx2>;

}  // namespace pylatent::vae
