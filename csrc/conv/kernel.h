// The kernel, written once over a vector type V (see common/vectors.h).
#pragma once

#include "conv/elementwise.h"
#include "conv/multiply.h"
#include "conv/transforms.h"

namespace pylatent::conv {
namespace {

template <class V>
constexpr Kernel kernel_for{V::rows,        kColumns<V>,   multiply<V>,     to_points<V>,
                            from_points<V>, finish_row<V>, scale<V, float>, scale<V, uint8_t>,
                            add_moments<V>, maximum<V>,    gelu<V>,         exponentiate<V>};

}  // namespace
}  // namespace pylatent::conv
