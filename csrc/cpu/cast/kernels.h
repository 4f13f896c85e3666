// The casts, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/cast/cast.h"
#include "cpu/cast/dequantize.h"
#include "cpu/cast/fused_cast.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_PLAN(Cast, CastPlan);
QK_REGISTER_PLAN(FusedCast, FusedCastPlan);
QK_REGISTER_PLAN(Dequantize, DequantizePlan);
QK_REGISTER_PLAN(Embedding, DequantizePlan);
QK_REGISTER_PLAN(Hadamard, HadamardPlan);

}  // namespace qk::cpu
