// Eight consecutive values of a product's operand, as floats, for any format, length and alignment. Those
// past the end of the row are zeros. `col` is a multiple of eight.
#pragma once

#include "cuda/gemm/row_scale.cuh"

namespace qk::cuda {

// Up to 8 of `count` bytes at any address, little-endian.
__device__ __forceinline__ uint64_t load_bytes(const uint8_t* from, int64_t count) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  if (count >= 8 && address % 8 == 0) return *reinterpret_cast<const uint64_t*>(from);
  if (count == 4 && address % 4 == 0) return *reinterpret_cast<const uint32_t*>(from);
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bytes |= i < count ? uint64_t{from[i]} << 8 * i : 0;
  return bytes;
}

__device__ __forceinline__ void load_octet(const Dense& dense, int64_t cols, int64_t row, int64_t col,
                                           float* values) {
  const int64_t index = row * cols + col;
  const auto* from = static_cast<const uint8_t*>(dense.data) + index * size_of(dense.dtype);
  const auto* vectors = reinterpret_cast<const uint4*>(from);
  if (col + kOctet > cols || reinterpret_cast<uintptr_t>(from) % 16 != 0) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = col + i < cols ? load_float(dense, index + i) : 0.0f;
  } else if (dense.dtype == DType::float32) {
    unpack_vector<float>(__ldg(vectors), values);
    unpack_vector<float>(__ldg(vectors + 1), values + 4);
  } else if (dense.dtype == DType::float16) {
    unpack_vector<__half>(__ldg(vectors), values);
  } else {
    unpack_vector<__nv_bfloat16>(__ldg(vectors), values);
  }
}

// `table` is from fill_code_table(), and `factor` takes the place of row_scale(). An Inf code stays Inf, so
// that the epilogue notices it.
__device__ __forceinline__ void load_octet(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                           int64_t col, const float* table, float factor, float* values) {
  const Layout& layout = q.layout;
  const int bits = layout.element.bits;
  const int64_t offset = col / kOctet * bits;
  const uint64_t codes =
      load_bytes(q.data + row * layout.row_bytes + offset, min_of<int64_t>(bits, layout.row_bytes - offset));
  const bool one_block = !is_blocked(layout) || layout.block_cols % kOctet == 0;
  float scale = factor, zero_point = 0.0f;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] = 0.0f;
    if (col + i >= layout.cols) continue;
    if (i == 0 ? is_blocked(layout) || layout.has_zero_point : !one_block) {
      const int64_t block = blocks.at(row, col + i);
      if (is_blocked(layout)) scale = block_multiplier(q, block, factor);
      zero_point = block_zero_point(q, block);
    }
    const float element = table[codes >> bits * i & ((1 << bits) - 1)] - zero_point;
    values[i] = isinf(element) ? element * scale : scaled_value(element, scale, DType::float32);
  }
}

}  // namespace qk::cuda
