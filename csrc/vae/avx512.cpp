#include "common/avx512.h"

#include "vae/kernel.h"

namespace pylatent::vae {

const Kernel avx512_kernel = kernel_for<Avx512>;

}  // namespace pylatent::vae
