// A format, and where it puts the codes and scales of a [rows, cols] matrix.
#pragma once

#include "formats/dtype.h"
#include "formats/packing.h"

namespace qk {

// How a block's scale is found.
enum class ScaleKind : int32_t {
  ratio,         // The block's range over the element's, rounded to the scale's type.
  power_of_two,  // Only an exponent, by a ScaleRule.
  two_level,     // A ratio, as a multiple of one fp32 scale for the tensor.
};

enum class ScaleRule : int32_t { floor, rceil, even, ceil };

struct ScaleType {
  ScaleKind kind;
  Element code;  // The float that is stored, of 8, 16 or 32 bits. A NaN scale is its nan_code.

  QK_INLINE constexpr int64_t bytes() const { return code.bits >> 3; }
  QK_INLINE constexpr bool is_fp32() const { return code.bits == 32; }
  QK_INLINE constexpr bool is_power_of_two() const { return kind == ScaleKind::power_of_two; }
  QK_INLINE constexpr bool is_two_level() const { return kind == ScaleKind::two_level; }
};

QK_INLINE constexpr bool operator==(const ScaleType& a, const ScaleType& b) {
  return a.kind == b.kind && a.code == b.code;
}

constexpr ScaleType kFp32Scale{ScaleKind::ratio,
                               {ElementKind::floating, 32, kFloatMax, 23, -126, kNanBits, kInfBits}};
constexpr ScaleType kFp16Scale{ScaleKind::ratio, half_element()};
constexpr ScaleType kE8m0Scale{ScaleKind::power_of_two, {ElementKind::floating, 8, 0x1p127f, 0, -127, 0xFF}};

struct NamedScale {
  const char* name;
  ScaleType type;
};

// The same names as in qkernels/formats.py.
constexpr NamedScale kScales[] = {
    {"fp32", kFp32Scale},
    {"fp16", kFp16Scale},
    {"bf16", {ScaleKind::ratio, {ElementKind::floating, 16, 0x1.fep127f, 7, -126, 0x7FC0, 0x7F80}}},
    {"e8m0", kE8m0Scale},
    {"e4m3", {ScaleKind::two_level, kE4m3}},
};

constexpr int64_t kWholeAxis = -1;

struct Format {
  Element element;
  int64_t block_rows;  // Positive, or kWholeAxis.
  int64_t block_cols;
  ScaleType scale;
  ScaleRule rule;
  bool has_zero_point = false;  // Only for integers under a ratio.
};

// Rows of codes are `row_bytes` apart, padded with zero bits. Scales, and zero points if there are any, are
// [row_blocks, col_blocks], row-major.
struct Layout {
  Element element;
  ScaleType scale;
  ScaleRule rule;
  bool has_zero_point;
  int64_t rows, cols;
  int64_t block_rows, block_cols;  // At least 1, and at most the axis unless that is empty.
  int64_t row_blocks, col_blocks;  // A whole axis is one block even when it is empty.
  int64_t row_bytes;

  QK_INLINE constexpr int64_t blocks() const { return row_blocks * col_blocks; }
};

QK_INLINE constexpr Layout layout_of(const Format& format, int64_t rows, int64_t cols) {
  Layout layout{format.element, format.scale, format.rule, format.has_zero_point, rows, cols, 1, 1, 1, 1, 0};
  const bool all_rows = format.block_rows == kWholeAxis, all_cols = format.block_cols == kWholeAxis;
  if (rows > 0) layout.block_rows = all_rows || format.block_rows > rows ? rows : format.block_rows;
  if (cols > 0) layout.block_cols = all_cols || format.block_cols > cols ? cols : format.block_cols;
  if (!all_rows) layout.row_blocks = ceil_div(rows, layout.block_rows);
  if (!all_cols) layout.col_blocks = ceil_div(cols, layout.block_cols);
  layout.row_bytes = packed_bytes(cols, format.element.bits);
  return layout;
}

}  // namespace qk
