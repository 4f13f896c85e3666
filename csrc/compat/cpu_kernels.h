// Other libraries' CPU kernels, for the instruction set whose primitives were included first.
#pragma once

#include "compat/modelopt/cpu.h"
#include "compat/trtllm/cpu.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_PLAN(modelopt::FakeCast, ElementwisePlan<modelopt::FakeCast, fake_cast_any>);
QK_REGISTER_PLAN(modelopt::Pack, ElementwisePlan<modelopt::Pack, pack_nibbles>);
QK_REGISTER_PLAN(modelopt::Unpack, ElementwisePlan<modelopt::Unpack, unpack_nibbles>);
QK_REGISTER_PLAN(modelopt::BlockCast, BlockCastPlan);
QK_REGISTER_PLAN(trtllm::TensorCast, ElementwisePlan<trtllm::TensorCast, multiply_to_int8>);
QK_REGISTER_PLAN(trtllm::RowCast, RowCastPlan);

}  // namespace qk::cpu
