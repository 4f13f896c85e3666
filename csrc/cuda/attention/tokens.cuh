// Reads keys or values as floats, eight columns at a time, from a page in any format.
#pragma once

#include "cuda/common/device.h"
#include "cuda/common/divider.h"
#include "cuda/common/quantized.cuh"
#include "problems/attention.h"

namespace qk::cuda {

// Where a page is. It leaves out what pages share, so that many fit in a kernel's parameters.
struct PagePlace {
  Parts<false> parts;  // Floats are in `data`.
  Strides strides;
  int64_t head_bytes;

  static PagePlace of(const Page& page) {
    const Parts<false> floats{static_cast<const uint8_t*>(page.dense.data)};
    return {page.is_quantized ? page.quantized : floats, page.strides, page.head_bytes};
  }
};

// What all the pages of the keys, or of the values, share.
struct TokenFormat {
  bool is_quantized;
  DType dtype;
  Layout layout;
  BlockFinder blocks;
  int64_t cols;

  static TokenFormat of(const Page& page, int64_t cols) {
    const Layout layout = page.is_quantized && page.tokens * cols > 0
                              ? page.quantized.layout
                              : layout_of({kInt8, 1, 1, kFp32Scale}, 1, 1);
    return {page.is_quantized, page.dense.dtype, layout, BlockFinder(layout), cols};
  }
};

// Whether any eight columns are one aligned access, under one scale. Caches of 8 and 4 bits are.
inline bool has_whole_octets(const Page& page) {
  const Layout& layout = page.quantized.layout;
  const int bits = layout.element.bits;
  return page.is_quantized && (bits == 8 || bits == 4) && layout.cols % kOctet == 0 &&
         layout.block_cols % kOctet == 0 && is_aligned(page.quantized.data, bits) &&
         page.head_bytes % bits == 0;
}

// One head of one page. `table` is from fill_code_table().
template <bool kWholeOctets>
class TokenReader {
 public:
  __device__ __forceinline__ TokenReader(const TokenFormat& format, const PagePlace& page, const float* table,
                                         int64_t batch, int64_t head, int64_t batch_and_head)
      : format_(format),
        page_(page),
        table_(table),
        first_(page.strides(batch, head, 0)),
        shift_(batch_and_head * page.head_bytes),
        global_(format.layout.scale.is_two_level() ? *page.parts.global_scale : 1.0f) {}

  // `col` is a multiple of eight, inside the row. Columns past its end are zeros.
  __device__ __forceinline__ void read(int64_t token, int64_t col, float (&values)[kOctet]) const {
    const Layout& layout = format_.layout;
    const int64_t row = first_ + token * page_.strides.token;
    if constexpr (kWholeOctets) {
      const int bits = layout.element.bits;
      const uint8_t* from = codes(row) + col / kOctet * bits;
      const uint64_t word =
          bits == 8 ? *reinterpret_cast<const uint64_t*>(from) : *reinterpret_cast<const uint32_t*>(from);
      const Scale scale = scale_at(row, col);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) values[i] = value(static_cast<int32_t>(word >> bits * i), scale);
    } else {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) values[i] = 0.0f;
      // Not unrolled, for the size of the code. So `values` is filled by selects, to stay in registers.
#pragma unroll 1
      for (int i = 0; i < kOctet && col + i < format_.cols; ++i) {
        const float one = format_.is_quantized ? value(code_at(codes(row), col + i, layout.element.bits),
                                                       scale_at(row, col + i))
                                               : load_float(page_.parts.data, format_.dtype, row + col + i);
#pragma unroll
        for (int j = 0; j < kOctet; ++j) values[j] = i == j ? one : values[j];
      }
    }
  }

 private:
  struct Scale {
    float multiplier, zero_point;
  };

  __device__ __forceinline__ const uint8_t* codes(int64_t row) const {
    return page_.parts.data + shift_ + row * format_.layout.row_bytes;
  }

  __device__ __forceinline__ Scale scale_at(int64_t row, int64_t col) const {
    const Layout& layout = format_.layout;
    const int64_t block = format_.blocks.at(row, col);
    const int32_t stored =
        load_scale(static_cast<const uint8_t*>(page_.parts.scale) + shift_, layout.scale, block);
    return {multiplier<float>(stored, layout, global_),
            layout.has_zero_point ? page_.parts.zero_point[shift_ + block] : 0.0f};
  }

  __device__ __forceinline__ float value(int32_t code, Scale scale) const {
    const float element = table_[code & ((1 << format_.layout.element.bits) - 1)];
    return scaled_value(element - scale.zero_point, scale.multiplier, DType::float32);
  }

  const TokenFormat& format_;
  const PagePlace& page_;
  const float* table_;
  const int64_t first_, shift_;
  const float global_;
};

}  // namespace qk::cuda
