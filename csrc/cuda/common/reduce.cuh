// Maxima and sums over a team: a power of two of neighbouring threads, aligned to its size. Every thread gets
// its team's result, with the same bits.
#pragma once

#include "cuda/common/launch.cuh"

namespace qk::cuda {

struct Max {
  __device__ __forceinline__ int32_t operator()(int32_t a, int32_t b) const { return a > b ? a : b; }
};

struct Sum {
  template <class V>
  __device__ __forceinline__ V operator()(V a, V b) const {
    return a + b;
  }
};

// For teams of up to a warp. The whole warp must call it.
template <class V, class Op>
__device__ __forceinline__ V reduce_lanes(V value, int lanes, Op op) {
#pragma unroll 1
  for (int flip = lanes / 2; flip > 0; flip /= 2) value = op(value, __shfl_xor_sync(kFullWarp, value, flip));
  return value;
}

// The whole block must call it. `slots` is shared memory for one value a warp, free again on return.
template <class V, class Op>
__device__ __forceinline__ V reduce_team(V value, int team, Op op, V* slots) {
  if (team <= kWarpSize) return reduce_lanes(value, team, op);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, warps = team / kWarpSize;
#pragma unroll
  for (int flip = kWarpSize / 2; flip > 0; flip /= 2)
    value = op(value, __shfl_xor_sync(kFullWarp, value, flip));
  if (lane == 0) slots[warp] = value;
  __syncthreads();  // Every slot is written.
  value = slots[(warp & -warps) + (lane & (warps - 1))];
  __syncthreads();  // Every slot is read.
  return reduce_lanes(value, warps, op);
}

}  // namespace qk::cuda
