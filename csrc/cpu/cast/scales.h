// Block scales and zero points along a run of columns: reading and writing them, and pairing them with
// vectors.
#pragma once

#include "cpu/runtime/workers.h"
#include "cpu/simd/rows.h"
#include "formats/scale.h"

namespace qk::cpu {
namespace {

// Spans start on a multiple of this, which is whole vectors and whole bytes of codes.
constexpr int64_t kSpanUnit = std::max(kLanes, kOctet);

// Columns [first, first + count) of a row, and the blocks that they touch.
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

  // From a column to its entry after spread(), unless the span is ragged.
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

// A span's entries: what its codes are multiplied by, and what is taken from them first.
struct SpanScales {
  float* multipliers;
  float* zero_points;  // Null if the layout has none.
};

// A SpanScales for each worker, for spans of up to `cols` columns.
class ScaleBuffers {
 public:
  ScaleBuffers() = default;
  ScaleBuffers(const Layout& layout, int64_t cols, int64_t workers, Arena& arena)
      : multipliers_(arena.take<float>(workers, scale_capacity(layout, cols))) {
    if (layout.has_zero_point) zero_points_ = arena.take<float>(workers, scale_capacity(layout, cols));
  }

  SpanScales operator[](int64_t worker) const { return {multipliers_[worker], zero_points_[worker]}; }

 private:
  PerWorker<float> multipliers_, zero_points_;
};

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

// ---- Stored scales and zero points, of `size` bytes each

// Calls `use` with a copy of the layout whose type of scale is a constant, so that its codec folds.
template <class Use>
QK_INLINE void with_constant_scale(const Layout& layout, Use use) {
  unrolled<std::size(kScales)>([&](auto row) __attribute__((always_inline)) {
    constexpr ScaleType kType = kScales[row].type;
    if (!(layout.scale == kType)) return;
    Layout constant = layout;
    constant.scale = kType;
    use(constant);
  });
}

QK_INLINE I load_stored(const uint8_t* from, int64_t size) {
  return size == 4 ? load<I>(from) : size == 2 ? load_u16(from) : load_u8(from);
}

// `convert(bytes)` of entries `index` onwards, of `total`. Those past the last are zero bytes.
template <class Convert>
QK_INLINE auto load_entries(const void* entries, int64_t size, int64_t index, int64_t total,
                            Convert convert) {
  const uint8_t* from = offset(entries, index * size);
  uint8_t last[sizeof(I)];
  if (total - index < kLanes) {
    store(last, I{});
    memcpy(last, from, (total - index) * size);
    from = last;
  }
  return convert(from);
}

QK_INLINE I load_entries(const void* entries, int64_t size, int64_t index, int64_t total) {
  return load_entries(entries, size, index, total, [size](const uint8_t* p) { return load_stored(p, size); });
}

QK_INLINE void store_entry(void* entries, int64_t size, int64_t index, int32_t stored) {
  uint8_t* to = offset(entries, index * size);
  size == 4 ? store(to, stored) : size == 2 ? store(to, uint16_t(stored)) : store(to, uint8_t(stored));
}

// The first `count` lanes, or all of them.
QK_INLINE void store_entries(void* entries, int64_t size, int64_t index, int64_t count, I stored) {
  if (count >= kLanes) {
    uint8_t* to = offset(entries, index * size);
    size == 4 ? store(to, stored) : size == 2 ? store_u16(to, stored) : store_u8(to, stored);
  } else {
    for (int i = 0; i < count; ++i) store_entry(entries, size, index + i, stored[i]);
  }
}

// A ratio as it is stored, and the value of that.
struct RoundedScale {
  I stored;
  F value;
};

// As encode_scale and decode_scale. Most processors have instructions for fp16.
QK_INLINE RoundedScale round_scale(F scale, const ScaleType& type) {
  if (!(type == kFp16Scale)) {
    const I stored = encode_scale(scale, type.code);
    return {stored, decode_scale<F>(stored, type.code)};
  }
  constexpr float kLeast = 0x1p-24f, kOverflows = 65520.0f;
  uint8_t halves[2 * kLanes];
  store_half(halves, scale < kOverflows ? max_of(scale, splat<F>(kLeast)) : nan_of<F>());
  return {load_u16(halves), load_half(halves)};
}

QK_INLINE F load_zero_points(const uint8_t* from) { return to_float(load_i8(from)); }

// The multipliers of scales [index, index + count), and arbitrary ones to the end of a vector.
void read_multipliers(const Quantized& q, int64_t index, int64_t count, float* multipliers) {
  const void* scales = q.scale;
  with_constant_scale(q.layout, [&](const Layout& layout) __attribute__((always_inline)) {
    const float global = layout.scale.is_two_level() ? *q.global_scale : 1.0f;
    const int64_t size = layout.scale.bytes();
    for (int64_t b = 0; b < count; b += kLanes) {
      prefetch(scales, (index + b) * size + 512);
      store(multipliers + b, load_entries(scales, size, index + b, layout.blocks(),
                                          [&](const uint8_t* p) __attribute__((always_inline)) {
                                            return layout.scale == kFp16Scale
                                                       ? load_half(p)
                                                       : multiplier<F>(load_stored(p, size), layout, global);
                                          }));
    }
  });
}

// ---- Pairing entries with vectors

// Readies one entry for each block for for_each_vector. A span that is not regular needs one for each vector,
// or if it is ragged, for each column.
QK_INLINE void spread(const Span& span, float* entries) {
  if (span.is_regular()) return;
  const int64_t cols = span.is_ragged() ? 1 : kLanes;
  if (span.is_ragged()) store(entries + span.count, splat<F>(1.0f));
  for (int64_t b = span.blocks - 1; b >= 0 && span.block_cols > 1; --b)
    std::fill(entries + span.start(b) / cols, entries + ceil_div(span.start(b + 1), cols), float{entries[b]});
}

QK_INLINE void spread(const Span& span, SpanScales scales) {
  spread(span, scales.multipliers);
  if (scales.zero_points) spread(span, scales.zero_points);
}

QK_INLINE F entry_at(const Span& span, const float* entries, int64_t i) {
  return span.is_ragged() ? load<F>(entries + i) : splat<F>(entries[i >> span.shift()]);
}

QK_INLINE void read_scales(const Quantized& q, int64_t row, const Span& span, SpanScales scales) {
  const Layout& layout = q.layout;
  const int64_t index =
      (layout.block_rows == 1 ? row : row / layout.block_rows) * layout.col_blocks + span.first_block;
  read_multipliers(q, index, span.blocks, scales.multipliers);
  for (int64_t b = 0; scales.zero_points && b < span.blocks; b += kLanes)
    store(scales.zero_points + b,
          load_entries(q.zero_point, 1, index + b, layout.blocks(), load_zero_points));
  spread(span, scales);
}

// Calls `body(i, entry)` for each vector that starts within the span's first `count` columns.
// `entry(entries)` is that vector's multipliers or zero points.
template <class Body>
QK_INLINE void for_each_vector(const Span& span, int64_t count, Body body) {
  if (span.is_ragged()) {
    for (int64_t i = 0; i < count; i += kLanes)
      body(i, [i](const float* entries) { return load<F>(entries + i); });
    return;
  }
  const int shift = span.shift();
  QK_PRAGMA(GCC unroll 2)
  for (int64_t i = 0; i < count; i += kLanes)
    body(i, [entry = i >> shift](const float* entries) { return splat<F>(entries[entry]); });
}

}  // namespace
}  // namespace qk::cpu
