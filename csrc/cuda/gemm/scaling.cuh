// From a sum to a result. The mma.sync kernels and CUTLASS's share it.
#pragma once

#include "cuda/common/activation.cuh"

namespace qk::cuda {

// Adding it changes nothing, not even the sign of a zero.
constexpr float kNoBias = -0.0f;

// The product of two such scales is a normal fp32.
__device__ __forceinline__ bool is_moderate(float scale) {
  return (fabsf(scale) >= 0x1p-60f) & (fabsf(scale) <= 0x1p60f);
}

// The order of operations is fixed for exact int8. Elsewhere the scales' product can leave fp32's range while
// the result does not, and then they are applied in turn.
template <bool kExactInt8>
__device__ __forceinline__ float scaled_sum(float sum, float x_scale, float w_scale) {
  const float both = __fmul_rn(x_scale, w_scale);
  if (kExactInt8 || (fabsf(both) >= 0x1p-126f && fabsf(both) <= kFloatMax)) return __fmul_rn(sum, both);
  const bool x_first = fabsf(x_scale) > fabsf(w_scale);
  return __fmul_rn(__fmul_rn(sum, x_first ? x_scale : w_scale), x_first ? w_scale : x_scale);
}

}  // namespace qk::cuda
