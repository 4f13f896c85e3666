// Block scales along a run of columns: reading and writing them, and pairing them with vectors.
#pragma once

#include "cpu/simd/rows.h"
#include "formats/scale.h"

namespace qk::cpu {
namespace {

// Columns [first, first + count) of a row, and the blocks that they touch. `first` is a multiple of kLanes.
struct Span {
  int64_t first, count;
  int64_t first_block, blocks;
  int64_t head;        // The columns in the first block.
  int64_t block_cols;  // The columns in each later one, unless the span ends first.

  QK_INLINE Span(const Layout& layout, int64_t first, int64_t count)
      : first(first), count(count), first_block(0), blocks(1), head(count), block_cols(layout.block_cols) {
    if (layout.col_blocks == 1) return;
    first_block = first / block_cols;
    head = std::min(count, (first_block + 1) * block_cols - first);
    blocks = 1 + ceil_div(count - head, block_cols);
  }

  // Whether blocks are multiples of `cols`, if there are several.
  QK_INLINE bool has_blocks_of(int64_t cols) const { return blocks <= 1 || block_cols % cols == 0; }

  // Whether some vector holds columns of two blocks.
  QK_INLINE bool is_ragged() const { return !has_blocks_of(kLanes); }

  // Whether a column's block within the span is its position shifted right, by shift().
  QK_INLINE bool is_regular() const {
    return blocks == 1 ||
           (head == block_cols && block_cols >= kLanes && (block_cols & (block_cols - 1)) == 0);
  }

  // From a column to its entry after spread_multipliers(), unless the span is ragged.
  QK_INLINE int shift() const {
    return blocks == 1 ? 63 : __builtin_ctzll(is_regular() ? block_cols : kLanes);
  }

  // How many of those entries there are.
  QK_INLINE int64_t entries() const { return is_regular() ? blocks : ceil_div(count, kLanes); }

  // Where block `b` of the span starts within it.
  QK_INLINE int64_t start(int64_t b) const {
    return b == 0 ? 0 : std::min(count, head + (b - 1) * block_cols);
  }
};

// Entries for a span's scales or maxima, which are handled a vector at a time, even once spread.
QK_INLINE int64_t scale_capacity(const Layout& layout, int64_t cols) {
  const bool ragged = layout.col_blocks > 1 && layout.block_cols % kLanes != 0;
  return (ragged ? cols : layout.col_blocks == 1 ? 1 : ceil_div(cols, kLanes)) + kLanes;
}

// The matrix as one long row, if its blocks and codes keep their order that way. Short rows then cost
// nothing extra.
QK_INLINE Layout flattened(Layout layout) {
  const bool one_block = layout.row_blocks == 1 && layout.col_blocks == 1;
  const bool tiles_rows =
      layout.block_rows == 1 && layout.cols % layout.block_cols == 0 && layout.block_cols % kLanes == 0;
  if (layout.cols * layout.element.bits != layout.row_bytes * 8 || !(one_block || tiles_rows)) return layout;
  if (one_block) layout.block_cols *= layout.rows;
  layout.cols *= layout.rows;
  layout.row_bytes *= layout.rows;
  layout.col_blocks *= layout.row_blocks;
  layout.rows = layout.block_rows = layout.row_blocks = 1;
  return layout;
}

// ---- Stored scales

// Scales `index` onwards, of `total`. Lanes past the last are zero.
QK_INLINE I load_scales(const void* scales, const ScaleType& type, int64_t index, int64_t total) {
  const int64_t size = type.bytes();
  const uint8_t* from = offset(scales, index * size);
  uint8_t last[sizeof(I)];
  if (total - index < kLanes) {
    store(last, I{});
    memcpy(last, from, (total - index) * size);
    from = last;
  }
  return type.is_fp32() ? load<I>(from) : load_u8(from);
}

QK_INLINE void store_scale(void* scales, const ScaleType& type, int64_t index, int32_t stored) {
  type.is_fp32() ? store(offset(scales, 4 * index), stored) : store(offset(scales, index), uint8_t(stored));
}

// The first `count` lanes, or all of them.
QK_INLINE void store_scales(void* scales, const ScaleType& type, int64_t index, int64_t count, I stored) {
  if (count >= kLanes) {
    type.is_fp32() ? store(offset(scales, 4 * index), stored) : store_u8(offset(scales, index), stored);
  } else {
    for (int i = 0; i < count; ++i) store_scale(scales, type, index + i, stored[i]);
  }
}

// The multipliers of scales [index, index + count), and arbitrary ones to the end of a vector.
void read_multipliers(const Quantized& q, int64_t index, int64_t count, float* multipliers) {
  const Layout layout = q.layout;
  const void* scales = q.scale;
  const float global = layout.scale.is_two_level() ? *q.global_scale : 1.0f;
  const int64_t total = layout.row_blocks * layout.col_blocks;
  for (int64_t b = 0; b < count; b += kLanes) {
    prefetch(scales, (index + b) * layout.scale.bytes() + 512);
    store(multipliers + b,
          multiplier<F>(load_scales(scales, layout.scale, index + b, total), layout, global));
  }
}

// ---- Pairing scales with vectors

// Readies one multiplier for each block for for_each_vector. A span that is not regular needs one for each
// vector, or if it is ragged, for each column.
QK_INLINE void spread_multipliers(const Span& span, float* multipliers) {
  if (span.is_regular()) return;
  const int64_t cols = span.is_ragged() ? 1 : kLanes;
  if (span.is_ragged()) store(multipliers + span.count, splat<F>(1.0f));
  for (int64_t b = span.blocks - 1; b >= 0 && span.block_cols > 1; --b) {
    std::fill(multipliers + span.start(b) / cols, multipliers + ceil_div(span.start(b + 1), cols),
              float{multipliers[b]});
  }
}

QK_INLINE F multiplier_at(const Span& span, const float* multipliers, int64_t i) {
  return span.is_ragged() ? load<F>(multipliers + i) : splat<F>(multipliers[i >> span.shift()]);
}

QK_INLINE void read_multipliers(const Quantized& q, int64_t row, const Span& span, float* multipliers) {
  const int64_t row_block = q.layout.block_rows == 1 ? row : row / q.layout.block_rows;
  read_multipliers(q, row_block * q.layout.col_blocks + span.first_block, span.blocks, multipliers);
  spread_multipliers(span, multipliers);
}

// Calls `body(i, multiplier)` for each vector that starts within the span's first `count` columns.
template <class Body>
QK_INLINE void for_each_vector(const Span& span, int64_t count, const float* multipliers, Body body) {
  if (span.is_ragged()) {
    for (int64_t i = 0; i < count; i += kLanes) body(i, load<F>(multipliers + i));
    return;
  }
  const int shift = span.shift();
  for (int64_t i = 0; i < count; i += kLanes) body(i, splat<F>(multipliers[i >> shift]));
}

}  // namespace
}  // namespace qk::cpu
