// One result, by fp32 arithmetic on dequantized values. It is slow, and only for what the tensor cores cannot
// do: values at the ends of fp32's range, Inf codes, and scales or weights that a library's operands cannot
// hold.
#pragma once

#include "cuda/gemm/row_scale.cuh"
#include "cuda/gemm/scaling.cuh"

namespace qk::cuda {

__device__ __forceinline__ float dequantized(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                             int64_t col) {
  const Layout& layout = q.layout;
  const int64_t block = blocks.at(row, col);
  const int32_t code = code_at(q.data + row * layout.row_bytes, col, layout.element.bits);
  return scaled_value(code_value(code, layout.element) - block_zero_point(q, block),
                      block_multiplier(q, block, tensor_scale(q)), DType::float32);
}

__device__ __forceinline__ float bias_of(const Product& p, uint32_t matrix, int64_t col) {
  return p.bias.data != nullptr ? load_float(p.bias, matrix * p.n + col) : kNoBias;
}

static __device__ __attribute__((noinline)) void recompute(const Operands& op, uint32_t matrix, int64_t row,
                                                           int64_t col) {
  const Product& p = op.problem;
  const Quantized w = p.w.matrix(matrix);
  float sum = 0.0f;
#pragma unroll 1
  for (int64_t i = 0; i < p.k && sum == sum; ++i) {
    const float x =
        p.x_is_quantized ? dequantized(p.x, op.x.blocks, row, i) : load_float(p.x_dense, row * p.k + i);
    sum = fmaf(x, dequantized(w, op.w.blocks, col, i), sum);
  }
  store_float(p.out, p.out_dtype, row * p.n + col, activate(sum + bias_of(p, matrix, col), p.activation));
}

}  // namespace qk::cuda
