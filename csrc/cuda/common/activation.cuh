// The activations of products and gated units.
#pragma once

#include <cuda_runtime.h>

#include "problems/cast.h"

namespace qk::cuda {

// GELU's tanh form is v * sigmoid(2u), as (1 + tanh u) / 2 = sigmoid(2u). So it shares SiLU's code, and does
// not cancel for negative v.
__device__ __forceinline__ float activate(float v, Activation activation) {
  if (activation == Activation::none) return v;
  if (activation == Activation::relu) return v < 0.0f ? 0.0f : v;
  constexpr float kLinear = 1.5957691216057308f;  // 2 * sqrt(2 / pi)
  const float argument = activation == Activation::silu ? v : v * fmaf(kLinear * 0.044715f, v * v, kLinear);
  // Within 2 ulps, in a quarter of the instructions of `/`. Past a divisor of 2^126 it gives 0.
  return __fdividef(v, 1.0f + expf(-argument));
}

// With one branch for all the values, not one for each.
template <int N>
__device__ __forceinline__ void activate_all(float (&values)[N], Activation activation) {
  const auto apply = [&](Activation fixed) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = activate(values[i], fixed);
  };
  if (activation == Activation::silu) return apply(Activation::silu);
  if (activation == Activation::gelu) return apply(Activation::gelu);
  if (activation == Activation::relu) apply(Activation::relu);
}

}  // namespace qk::cuda
