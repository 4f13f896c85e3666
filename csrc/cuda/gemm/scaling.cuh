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

// Turns sums into results, ready to be rounded. The tensor cores may be idle meanwhile, so each rare case
// costs one branch for all the values.
template <bool kExactInt8, int N, class Floats>
__device__ __forceinline__ void finish(float (&values)[N], const Floats& x_scales, const Floats& w_scales,
                                       const Floats& biases, Activation activation) {
  bool moderate = true;
#pragma unroll
  for (int i = 0; i < N; ++i) moderate &= is_moderate(x_scales[i]) & is_moderate(w_scales[i]);
  if (kExactInt8 || moderate) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scaled_sum<true>(values[i], x_scales[i], w_scales[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scaled_sum<false>(values[i], x_scales[i], w_scales[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = __fadd_rn(values[i], biases[i]);
  if (activation != Activation::none) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = activate(values[i], activation);
  }
}

}  // namespace qk::cuda
