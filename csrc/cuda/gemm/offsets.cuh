// The rows of a grouped product's groups. Those past the last offset count as one more group.
#pragma once

#include "cuda/common/launch.cuh"

namespace qk::cuda {

__device__ __forceinline__ int64_t group_start(const GroupedProduct& problem, int64_t group) {
  return group == 0 ? 0 : problem.offsets[group - 1];
}

__device__ __forceinline__ int64_t group_end(const GroupedProduct& problem, int64_t group) {
  return group == problem.groups ? problem.all.m : problem.offsets[group];
}

// Whether they rise from 0 to m. The whole block must call it.
__device__ __forceinline__ bool offsets_are_valid(const GroupedProduct& problem) {
  bool falls = false;
  for (int64_t group = threadIdx.x; group <= problem.groups; group += blockDim.x)
    falls |= group_end(problem, group) < group_start(problem, group);
  return !__syncthreads_or(falls);
}

}  // namespace qk::cuda
