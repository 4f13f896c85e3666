// Single codes, scales and zero points of a quantized matrix, in any format.
#pragma once

#include "cuda/common/dense.cuh"
#include "formats/scale.h"
#include "problems/operands.h"

namespace qk::cuda {

// In memory, because a table indexed at run time cannot live in registers.
static __device__ const Codebook kNf4 = nf4_codebook();

// decode_element, without the local table that would give every kernel a stack frame.
__device__ __forceinline__ float code_value(int32_t code, const Element& e) {
  if (e.kind == ElementKind::codebook) return kNf4.value[code & 15];
  return e.kind == ElementKind::integer ? decode_integer<float>(code, e) : decode_float<float>(code, e);
}

constexpr int kTableCodes = 256;

// The thread block fills `table`, in shared memory, with the value of every byte, so that decoding is one
// load for every element type. The bits above a code make no difference. A barrier must follow.
__device__ __forceinline__ void fill_code_table(float* table, const Element& e) {
#pragma unroll 1
  for (int code = threadIdx.x; code < kTableCodes; code += blockDim.x) table[code] = code_value(code, e);
}

// A scale as it is stored, in the low bits.
__device__ __forceinline__ int32_t load_scale(const void* scales, const ScaleType& type, int64_t block) {
  if (type.bytes() == 4) return static_cast<const int32_t*>(scales)[block];
  if (type.bytes() == 2) return static_cast<const uint16_t*>(scales)[block];
  return static_cast<const uint8_t*>(scales)[block];
}

__device__ __forceinline__ void store_scale(void* scales, const ScaleType& type, int64_t block,
                                            int32_t stored) {
  if (type.bytes() == 4) {
    static_cast<int32_t*>(scales)[block] = stored;
  } else if (type.bytes() == 2) {
    static_cast<uint16_t*>(scales)[block] = static_cast<uint16_t>(stored);
  } else {
    static_cast<uint8_t*>(scales)[block] = static_cast<uint8_t>(stored);
  }
}

__device__ __forceinline__ float tensor_scale(const Quantized& q) {
  return q.layout.scale.is_two_level() ? *q.global_scale : 1.0f;
}

// `global` is tensor_scale(q), or the part of it that the caller wants applied.
__device__ __forceinline__ float block_multiplier(const Quantized& q, int64_t block, float global) {
  return multiplier<float>(load_scale(q.scale, q.layout.scale, block), q.layout, global);
}

// Subtracting the 0 of a format without zero points changes nothing, not even the sign of a zero.
__device__ __forceinline__ float block_zero_point(const Quantized& q, int64_t block) {
  return q.layout.has_zero_point ? q.zero_point[block] : 0.0f;
}

// What an element, less its zero point, stands for, ready to be rounded to `dtype`.
__device__ __forceinline__ float scaled_value(float element, float multiplier, DType dtype) {
  return clamp(element * multiplier, -finite_max(dtype), finite_max(dtype));
}

}  // namespace qk::cuda
