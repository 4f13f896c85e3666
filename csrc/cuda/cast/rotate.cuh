// The Hadamard rotation of values that are spread over the lanes of a warp.
#pragma once

#include "cuda/cast/codec.cuh"

namespace qk::cuda {

// Rotates runs of `size` values. Each lane holds N consecutive ones, which are the `piece`th N of the matrix,
// and the pieces of one run are in an aligned group of lanes, in rising or falling order. Butterflies at
// strides below N stay in registers, and the rest take a shuffle. The whole warp must call it.
template <int N>
__device__ __forceinline__ void rotate(Floats<N>& values, int64_t piece, int size) {
  static_assert(N * kWarpSize >= kLargestRotation);
#pragma unroll
  for (int stride = 1; stride < N; stride *= 2) {
    if (stride >= size) break;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & stride) continue;
      const float a = values.at[i], b = values.at[i + stride];
      values.at[i] = a + b;
      values.at[i + stride] = a - b;
    }
  }
#pragma unroll 1
  for (int flip = 1; flip * N < size; flip *= 2) {
    const float sign = piece & flip ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values.at[i] = fmaf(values.at[i], sign, __shfl_xor_sync(kFullWarp, values.at[i], flip));
    }
  }
  const float factor = rotation_factor(size);
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] *= factor;
}

}  // namespace qk::cuda
