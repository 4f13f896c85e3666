// The rounding kernels, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/rounding/columns.h"
#include "cpu/rounding/scale_search.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_PLAN(ScaleSearch, ScaleSearcher);
QK_REGISTER_PLAN(ColumnRounding, ColumnRounder);

}  // namespace qk::cpu
