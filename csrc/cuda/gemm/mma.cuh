// The tensor-core instruction for each kind of operand. w is always its `a`, and x its `b`.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/gemm/kernels.h"

namespace qk::cuda {

template <Math kMath>
struct Mma {
  using Accumulator = std::conditional_t<kMath == Math::int8, int32_t, float>;

  // FP8 tensor cores drop what lies 13 bits below the largest term, running sum included. So kernels start
  // afresh after at most kShortSumTerms, and add up in fp32.
  static constexpr bool kShortSums = kMath == Math::e4m3 || kMath == Math::e4m3_blocks || kMath == Math::e5m2;

  static __device__ __forceinline__ void run(Accumulator (&c)[4], const uint32_t (&a)[4],
                                             const uint32_t (&b)[2]) {
    if constexpr (kMath == Math::int8) {
      ptx::mma_int8(c, a, b);
    } else if constexpr (kMath == Math::e5m2) {
      ptx::mma_e5m2(c, a, b);
    } else if constexpr (kShortSums) {
      ptx::mma_e4m3(c, a, b);
    } else {
      ptx::mma_bfloat(c, a, b);
    }
  }

  // Adds the product of 64 bytes of each row: two instructions.
  static __device__ __forceinline__ void add(Accumulator (&c)[4], const uint32_t (&a)[2][4],
                                             const uint32_t (&b)[4]) {
    const uint32_t first[2] = {b[0], b[1]}, second[2] = {b[2], b[3]};
    Accumulator fresh[4] = {};
    run(kShortSums ? fresh : c, a[0], first);
    run(kShortSums ? fresh : c, a[1], second);
    if constexpr (kShortSums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] += fresh[i];
    }
  }
};

}  // namespace qk::cuda
