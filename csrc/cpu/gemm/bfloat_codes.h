// A bf16 x times 4-bit or 8-bit weights, on a processor that multiplies pairs of bf16 into fp32 sums.
//
// Any code but NF4's is exact in bf16, even less its zero point. So each product is exact, and a stretch is
// scaled after it is summed, as in blocks.h.
#pragma once

#include "cpu/gemm/blocks.h"

#ifdef QK_HAS_BFLOAT_DOT
namespace qk::cpu {
namespace {

struct BfloatCodes {
  static constexpr int kDepth = 2, kBias = 0;
  static constexpr bool kIsNarrow = false, kIsFloat = true;
  static constexpr float kUnit = 1;

  static QK_INLINE U dot(U sum, U w, U x) { return U(dot_bfloat(F(sum), w, x)); }
  static QK_INLINE U widen(U sum) { return sum; }
  static QK_INLINE U load_x(const uint8_t* p) { return load<U>(p); }

  // The instruction flushes subnormals. From 2^-80 up, x gives none with any code, nor do their sums.
  static QK_INLINE U tiny_values(U words) {
    constexpr uint16_t kLeast = (127 - 80) << 7;
    return U((UH(words) & 0x7FFF) - 1 < uint16_t{kLeast - 1});
  }

  // A row's codes less their zero points, then zeros to a multiple of 32.
  static void unpack(const Reader& reader, int64_t row, uint32_t* out) {
    const Layout& layout = reader.q.layout;
    const uint8_t* const codes = reader.codes(row, 0);
    const int8_t* const zero_points =
        reader.q.zero_point ? reader.q.zero_point + first_scale(layout, row) : nullptr;
    const int64_t cols = round_up(layout.cols, 32), row_bytes = layout.row_bytes;
    const int64_t block = zero_points && layout.col_blocks > 1 ? layout.block_cols : cols;
    reader.with_decoder([&](auto decoder) {
      using Decoder = decltype(decoder);
      if constexpr (Decoder::kSlack == 0) {
        for (int64_t i = 0, b = 0; i < cols; ++b) {
          const F zero = splat<F>(zero_points && b < layout.col_blocks ? float(zero_points[b]) : 0.0f);
          for (const int64_t end = std::min(cols, i + block); i < end; i += kLanes) {
            prefetch(codes, i * Decoder::bits / 8 + 2048);
            const F values = read_up_to<kLanes * Decoder::bits / 8>(
                codes, i * Decoder::bits / 8, row_bytes, [&](const uint8_t* p) { return decoder(p, 0); });
            store_u16(offset(out, 2 * i), I(values * Decoder::kFactor - zero) >> 16);
          }
        }
      }
    });
  }
};

QK_INLINE bool suits_bfloat_dot(const Product& p) {
  const Element& w = p.w.layout.element;
  return !p.x_is_quantized && p.x_dense.dtype == DType::bfloat16 && (w.bits == 4 || w.bits == 8) &&
         w.kind != ElementKind::codebook && has_whole_stretches(p) && has_bfloat_dot();
}

}  // namespace
}  // namespace qk::cpu
#endif
