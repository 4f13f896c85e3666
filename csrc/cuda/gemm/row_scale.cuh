// How the scales of a product's operand are shared between the values that are multiplied and the epilogue.
#pragma once

#include "cuda/common/quantized.cuh"
#include "cuda/gemm/kernels.h"

namespace qk::cuda {

// The part of a row's scales that is the same all along it.
__device__ __forceinline__ float row_scale(const Quantized& q, const BlockFinder& blocks, int64_t row) {
  if (is_blocked(q.layout)) return tensor_scale(q);
  return block_multiplier(q, blocks.at(row, 0), tensor_scale(q));
}

// Codes in bf16 carry this power of two of their row's scale, and the epilogue applies the rest. That rounds
// nothing, and gives the sums their true size, so they overflow or underflow only if the result does. The
// limits keep any code, under any e4m3 scale, a normal bf16.
__device__ __forceinline__ float carried_part(float scale) {
  return clamp(bit_cast<float>(bits_of(scale) & kInfBits), 0x1p-90f, 0x1p70f);
}

__device__ __forceinline__ float remaining_part(float scale) {
  return scale * bit_cast<float>(2 * bits_of(1.0f) - bits_of(carried_part(scale)));
}

// Block scales of one level cannot be split that way, and the least of them would be subnormal in bf16.
// Weights carry them this much too large, and the epilogue takes that out again. Sums that overflow for it
// are redone.
constexpr float kBlockPrescale = 0x1p32f;

__device__ __forceinline__ bool prescales_blocks(const Operands& op) {
  const Layout& w = op.problem.w.layout;
  return op.plan.math == Math::e4m3_blocks ||
         (op.plan.math == Math::decode && !w.scale.is_two_level() && (is_blocked(w) || w.has_zero_point));
}

}  // namespace qk::cuda
