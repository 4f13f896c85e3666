// What both attention kernels share: runs of keys in fp32, masks and the softmax's terms.
#pragma once

#include "cpu/cast/decode.h"
#include "cpu/simd/activation.h"
#include "problems/attention.h"

namespace qk::cpu {
namespace {

constexpr float kInf = __builtin_inff();

// What a mask adds to the scores of up to kLanes keys. `index` is the first one's place in it.
QK_INLINE F load_mask(const Mask& mask, int64_t index, int64_t count) {
  const int64_t size = mask.is_bool ? 1 : size_of(mask.dtype);
  return load_entries(mask.data, size, index, index + count, [&](const uint8_t* p) {
    return !mask.is_bool ? load_values(p, mask.dtype) : load_u8(p) != 0 ? F{} : splat<F>(-kInf);
  });
}

// e^(score - top). Small terms are zero, for masked keys and to keep slow subnormals out of the sums.
QK_INLINE F softmax_term(F score, F top) {
  const F below = score - (top == -kInf ? F{} : top);
  return below < -60.0f ? F{} : exponential(below);
}

// Makes runs of one page's tokens into fp32 rows, padded with zeros to whole vectors.
class RunDecoder {
 public:
  RunDecoder(int64_t dim, int64_t longest, int64_t workers, Arena& arena)
      : dim_(dim),
        stride_(round_up(dim, kLanes)),
        rows_(arena.take<float>(workers, longest * stride_)),
        multipliers_(arena.take<float>(workers, longest * stride_ + kLanes)),
        zero_points_(arena.take<float>(workers, longest * stride_ + kLanes)) {}

  int64_t dim() const { return dim_; }
  int64_t stride() const { return stride_; }

  // An entry for each block of those tokens, where no block has two tokens.
  SpanScales read_token_scales(int64_t worker, const Page& page, int64_t first, int64_t count) const {
    const Layout& layout = page.quantized.layout;
    const SpanScales scales{multipliers_[worker], zero_points_[worker]};
    const int64_t index = first * layout.col_blocks, blocks = count * layout.col_blocks;
    read_multipliers(page.quantized, index, blocks, scales.multipliers);
    for (int64_t b = 0; layout.has_zero_point && b < blocks; b += kLanes)
      store(scales.zero_points + b,
            load_entries(page.quantized.zero_point, 1, index + b, layout.blocks(), load_zero_points));
    return scales;
  }

  // `first` is the first token's place in the page, by its strides.
  float* decode(int64_t worker, const Page& page, int64_t first, int64_t count) const {
    float* const out = rows_[worker];
    if (dim_ == 0) return out;
    if (!page.is_quantized) {
      for (int64_t i = 0; i < count; ++i)
        read_row(page.dense, first + i * page.strides.token, dim_, out + i * stride_);
      return out;
    }
    Reader reader(page.quantized);
    Layout& layout = reader.q.layout;
    const SpanScales scales{multipliers_[worker], layout.has_zero_point ? zero_points_[worker] : nullptr};
    const int64_t ahead = count * layout.row_bytes;
    // A head is short, so where they can be, its tokens are read as one row.
    if (dim_ % kSpanUnit == 0) layout = flattened(layout);
    if (layout.cols > dim_) {
      reader.read(0, Span(layout, first * dim_, count * dim_), kFloatMax, scales, out, ahead);
    } else {
      for (int64_t i = 0; i < count; ++i)
        reader.read(first + i, Span(layout, 0, dim_), kFloatMax, scales, out + i * stride_, ahead);
    }
    return out;
  }

 private:
  const int64_t dim_, stride_;
  const PerWorker<float> rows_, multipliers_, zero_points_;
};

}  // namespace
}  // namespace qk::cpu
