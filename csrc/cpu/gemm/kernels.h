// The products, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/gemm/grouped.h"
#include "cpu/gemm/product.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_KERNEL(Product, kAnyProduct);
QK_REGISTER_PLAN(ProductList, SideBySide<ProductList>);
QK_REGISTER_PLAN(GroupedProduct, GroupedPlan);

}  // namespace qk::cpu
