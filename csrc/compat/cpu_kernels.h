// Other libraries' CPU kernels, for the instruction set whose primitives were included first.
#pragma once

#include "compat/modelopt/cpu.h"
#include "compat/trtllm/cpu.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {

QK_REGISTER_KERNEL(modelopt::FakeCast);
QK_REGISTER_KERNEL(modelopt::Pack);
QK_REGISTER_KERNEL(modelopt::Unpack);
QK_REGISTER_KERNEL(modelopt::BlockCast);
QK_REGISTER_KERNEL(trtllm::TensorCast);
QK_REGISTER_KERNEL(trtllm::RowCast);

}  // namespace qk::cpu
