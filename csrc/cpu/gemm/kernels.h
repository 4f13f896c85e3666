// The products, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_KERNEL(Product);

}  // namespace qk::cpu
