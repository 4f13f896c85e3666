// Readers of the scales and zero points of 4-bit integers, for gemm_int4.cu. It takes a row in steps of four
// chunks. A span is the columns of a step that share a scale.
#pragma once

#include "cuda/common/dense.cuh"
#include "cuda/gemm/tiles.cuh"

namespace qk::cuda::int4_scales {

constexpr int kStepChunks = 4;

// What one row of w needs for the spans of a step. A pair of zero points is bytes 0 and 2 of a word.
template <int kSpans>
struct RowTerms {
  static constexpr int kPairs = (kSpans + 1) / 2;  // Pair i is spans i and i + kPairs.
  float scales[kSpans];
  uint32_t zero_points[kPairs];
};

// The index of the first scale of a row of the tile.
__device__ __forceinline__ int64_t first_block(const Operands& op, const TileOrigin& tile, int row) {
  return op.w.blocks.at(min_of(tile.w_row + row, op.w.rows - 1), 0);
}

// These two read the scales and zero points of one row of w. `fetch` starts to load those of the step that
// begins `ahead` chunks from here, `terms` returns them, and `advance` moves on.
//
// This one takes any, one at a time.
template <int kStepSpans>
class AnyScales {
 public:
  static constexpr int kSpans = kStepSpans;

  __device__ __forceinline__ AnyScales(const Operands& op, const TileOrigin& tile, int row) {
    const Quantized w = op.problem.w.matrix(tile.matrix);
    const int64_t first = first_block(op, tile, row);
    bytes_ = w.layout.scale.bytes();
    scales_ = static_cast<const uint8_t*>(w.scale) + first * bytes_;
    has_zero_points_ = w.layout.has_zero_point;
    zero_points_ = has_zero_points_ ? w.zero_point + first : nullptr;
    chunk_ = first_chunk(op);
    shift_ = is_blocked(w.layout) ? __ffs(static_cast<int>(w.layout.block_cols / 32)) - 1 : 31;
    last_ = pinned(w.layout.col_blocks - 1);
    padding_ = pinned(32 - 8 * bytes_);
    is_half_ = !has_fp32_exponent(w.layout.scale.code);
  }

  // Past the end of the row, where x is zero, it repeats the last block.
  __device__ __forceinline__ void fetch(int ahead) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const uint32_t block = min_of((chunk_ + ahead + span * kStepChunks / kSpans) >> shift_, last_);
      const uint8_t* scale = scales_ + uint64_t{block} * bytes_;
      next_scales_[span] = bytes_ == 4 ? __ldg(reinterpret_cast<const uint32_t*>(scale))
                                       : __ldg(reinterpret_cast<const uint16_t*>(scale));
      if (has_zero_points_) next_zero_points_[span] = __ldg(zero_points_ + block);
    }
  }

  __device__ __forceinline__ RowTerms<kSpans> terms() const {
    constexpr int kPairs = RowTerms<kSpans>::kPairs;
    RowTerms<kSpans> terms;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      // suits_int4() has seen that the type is fp16, or the upper bits of an fp32.
      const uint32_t stored = next_scales_[span];
      terms.scales[span] =
          is_half_ ? __half2float(__ushort_as_half(stored)) : bit_cast<float>(stored << padding_);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t first = next_zero_points_[i];
      terms.zero_points[i] =
          kSpans == 1 ? first : __byte_perm(first, next_zero_points_[(i + kPairs) % kSpans], 0x5410);
    }
    return terms;
  }

  __device__ __forceinline__ void advance(int chunks) { chunk_ += chunks; }

 private:
  const uint8_t* scales_;
  const int8_t* zero_points_;
  uint32_t bytes_, padding_, chunk_, shift_, last_;
  bool is_half_, has_zero_points_;
  uint32_t next_scales_[kSpans];
  int next_zero_points_[kSpans] = {};
};

// This one takes blocks of 32 that come in aligned fours, with one load for a step.
template <class Scale>
class ScaleVectors {
 public:
  static constexpr int kSpans = kStepChunks;

  __device__ __forceinline__ ScaleVectors(const Operands& op, const TileOrigin& tile, int row) {
    const Quantized w = op.problem.w.matrix(tile.matrix);
    const int64_t first = first_block(op, tile, row) + first_chunk(op);
    scales_ = static_cast<const Scale*>(w.scale) + first;
    has_zero_points_ = w.layout.has_zero_point;
    // Without zero points it is never read, but must be an address that can advance.
    zero_points_ = (has_zero_points_ ? w.zero_point : static_cast<const int8_t*>(w.scale)) + first;
  }

  __device__ __forceinline__ void fetch(int ahead) {
    next_scales_ = __ldg(reinterpret_cast<const Vector*>(scales_ + ahead));
    if (has_zero_points_) next_zero_points_ = __ldg(reinterpret_cast<const uint32_t*>(zero_points_ + ahead));
  }

  __device__ __forceinline__ RowTerms<kSpans> terms() const {
    const Vector& v = next_scales_;
    const uint32_t z = next_zero_points_;
    if constexpr (sizeof(Scale) == 4) {
      return {{v.x, v.y, v.z, v.w}, {z, z >> 8}};
    } else {
      return {{value(v.x, false), value(v.x, true), value(v.y, false), value(v.y, true)}, {z, z >> 8}};
    }
  }

  __device__ __forceinline__ void advance(int chunks) { scales_ += chunks, zero_points_ += chunks; }

 private:
  using Vector = std::conditional_t<sizeof(Scale) == 4, float4, uint2>;

  static __device__ __forceinline__ float value(uint32_t pair, bool high) {
    return std::is_same_v<Scale, __half> ? __half2float(__ushort_as_half(high ? pair >> 16 : pair))
                                         : bit_cast<float>(high ? pair & 0xFFFF0000u : pair << 16);
  }

  const Scale* scales_;
  const int8_t* zero_points_;
  bool has_zero_points_;
  Vector next_scales_;
  uint32_t next_zero_points_ = 0;
};

inline bool has_scale_vectors(const Quantized& w) {
  return w.layout.block_cols == 32 && w.layout.col_blocks % 4 == 0 &&
         is_aligned(w.scale, 4 * w.layout.scale.bytes()) && is_aligned(w.zero_point, 4);
}

}  // namespace qk::cuda::int4_scales
