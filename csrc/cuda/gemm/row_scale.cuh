// Single codes and scales of a product's operands, for everything outside the inner loops.
#pragma once

#include "cuda/common/dense.cuh"
#include "cuda/gemm/kernels.h"
#include "formats/scale.h"

namespace qk::cuda {

static __device__ const Codebook kNf4 = nf4_codebook();

// decode_element, without the local table that would give every kernel a stack frame.
__device__ __forceinline__ float code_value(int32_t code, const Element& e) {
  if (e.kind == ElementKind::codebook) return kNf4.value[code & 15];
  return e.kind == ElementKind::integer ? decode_integer<float>(code, e) : decode_float<float>(code, e);
}

__device__ __forceinline__ int32_t stored_scale(const Quantized& q, int64_t index) {
  return q.layout.scale.is_fp32() ? static_cast<const int32_t*>(q.scale)[index]
                                  : static_cast<const uint8_t*>(q.scale)[index];
}

__device__ __forceinline__ float tensor_scale(const Quantized& q) {
  return q.layout.scale.is_two_level() ? *q.global_scale : 1.0f;
}

// The part of a row's scales that is the same all along it.
__device__ __forceinline__ float row_scale(const Quantized& q, const BlockFinder& blocks, int64_t row) {
  if (is_blocked(q.layout)) return tensor_scale(q);
  return multiplier<float>(stored_scale(q, blocks.at(row, 0)), q.layout, tensor_scale(q));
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

// fp32 and e8m0 block scales cannot be split that way, and the least of them would be subnormal in bf16.
// Weights carry them this much too large, and the epilogue takes that out again. Sums that overflow for it
// are redone.
constexpr float kBlockPrescale = 0x1p32f;

__device__ __forceinline__ bool prescales_blocks(const Operands& op) {
  const Layout& w = op.problem.w.layout;
  return op.plan.math == Math::e4m3_blocks ||
         (op.plan.math == Math::decode && is_blocked(w) && !w.scale.is_two_level());
}

__device__ __forceinline__ float dequantized(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                             int64_t col) {
  const Layout& layout = q.layout;
  const int bits = layout.element.bits, shift = col * bits % 8;
  const uint8_t* bytes = q.data + row * layout.row_bytes + col * bits / 8;
  const int32_t code = (bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0)) >> shift;
  const int32_t stored = stored_scale(q, blocks.at(row, col));
  const float scale = multiplier<float>(stored, layout, tensor_scale(q));
  return clamp(code_value(code, layout.element) * scale, -kFloatMax, kFloatMax);
}

}  // namespace qk::cuda
