// The casts, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/cast/cast.h"
#include "cpu/cast/dequantize.h"
#include "cpu/cast/fused_cast.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_KERNEL(Cast);
QK_REGISTER_KERNEL(Dequantize);
QK_REGISTER_KERNEL(FusedCast);

}  // namespace qk::cpu
