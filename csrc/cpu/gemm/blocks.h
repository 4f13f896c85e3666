// What the integer kernels for block-scaled operands share: int8 x times 4-bit or 8-bit weights.
//
// A stretch is a run of K over which each operand has one scale. Its products are summed exactly, with the
// weight's codes made unsigned by a bias. The bias and any zero point, times the sum of x's codes, are taken
// off while the sum is still an integer. Stretches are then scaled and added in fp32.
#pragma once

#include "cpu/gemm/scaling_last.h"

namespace qk::cpu {
namespace {

// With the weight's kScalePrescale, a product of scales underflows only if all its products do.
constexpr float kXScalePrescale = 0x1p24f;
constexpr float kUndoPrescales = 1 / (kXScalePrescale * kScalePrescale);

struct Stretches {
  static constexpr int64_t kUnit = 16;
  static constexpr int64_t kLongest = 1 << 16;   // Sums of (code - zero point) × code fit 32 bits.
  static constexpr int64_t kMostCols = 1 << 26;  // Their numbers are exact in fp32.

  int64_t cols, count;  // The last may be short.
  int64_t per_x_block, per_w_block;

  explicit Stretches(const Product& p) {
    const auto block = [](const Layout& layout) { return layout.col_blocks == 1 ? 0 : layout.block_cols; };
    const int64_t x = p.x_is_quantized ? block(p.x.layout) : 0, w = block(p.w.layout);
    cols = x == 0 && w == 0 ? round_up(p.k, 8 * kLanes) : std::gcd(x, w);
    count = ceil_div(p.k, cols);
    per_x_block = x == 0 ? count : x / cols;
    per_w_block = w == 0 ? count : w / cols;
  }
};

// A kind of weight code. A value is (biased code - kBias) × kUnit. A lane multiplies kDepth of them at once.
template <class Biased>
struct SmallCodes {
  static constexpr int kBits = 4, kDepth = 4;
  static constexpr bool kIsNarrow = kPartialsAreNarrow, kIsFloat = false;
  static constexpr uint32_t kOnes = 0x01010101;

  static QK_INLINE U dot(U partial, U w, U x) { return dot_small(partial, w, x); }
  static QK_INLINE U widen(U partial) { return widen_partials(partial); }
  static QK_INLINE U load_x(const uint8_t* p) { return load<U>(p); }

  // A vector of biased codes in the order of their columns.
  static QK_INLINE U load_w(const uint8_t* p) {
    const UH bytes = load_u8_as_u16(p);
    return Biased::low(U(bytes | bytes << 4));
  }
};

// `low` and `high` give the biased codes in each byte's halves. A narrow partial sum holds kNarrowProducts.
struct Int4Codes : SmallCodes<Int4Codes> {
  static constexpr int kBias = 8, kNarrowProducts = 16;
  static constexpr float kUnit = 1;

#if QK_LANES == 16
  static QK_INLINE U low(U bytes) {
    return flip_and_mask(bytes, splat<U>(0x08080808u), splat<U>(0x0F0F0F0Fu));
  }
  static QK_INLINE U high(U bytes) { return low(bytes >> 4); }
#else
  static QK_INLINE U low(U bytes) { return (bytes ^ 0x88888888) & 0x0F0F0F0F; }
  static QK_INLINE U high(U bytes) { return (bytes ^ 0x88888888) >> 4 & 0x0F0F0F0F; }
#endif
};

// Twice an e2m1 value is an integer from -12 to 12.
struct E2m1Codes : SmallCodes<E2m1Codes> {
  static constexpr int kBias = 12, kNarrowProducts = 8;
  static constexpr float kUnit = 0.5f;
  static constexpr uint8_t kBiased[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static QK_INLINE U low(U bytes) { return load_shuffled(kBiased, bytes & 0x0F0F0F0F); }
  static QK_INLINE U high(U bytes) { return low(bytes >> 4); }
};

struct Int8Codes {
  static constexpr int kBits = 8, kDepth = kDotDepth, kBias = kDotIsBiased ? 128 : 0, kNarrowProducts = 0;
  static constexpr bool kIsNarrow = false, kIsFloat = false;
  static constexpr uint32_t kOnes = kDepth == 4 ? 0x01010101 : kDepth == 2 ? 0x00010001 : 1;
  static constexpr float kUnit = 1;

  static QK_INLINE U dot(U sum, U w, U x) { return cpu::dot(sum, w, x); }
  static QK_INLINE U widen(U sum) { return sum; }
  static QK_INLINE U load_x(const uint8_t* p) { return load_dot(p); }
  static QK_INLINE U load_w(const uint8_t* p) { return load_dot(p) ^ kDotBias; }
};

template <class Use>
QK_INLINE void with_codes(const Element& element, Use use) {
  element == kInt8 ? use(Int8Codes{}) : element == kE2m1 ? use(E2m1Codes{}) : use(Int4Codes{});
}

QK_INLINE bool has_whole_stretches(const Product& p) {
  if (p.k == 0 || p.k > Stretches::kMostCols) return false;
  const int64_t cols = Stretches(p).cols;
  return cols % Stretches::kUnit == 0 && cols <= Stretches::kLongest;
}

QK_INLINE bool has_integer_stretches(const Product& p) {
  if (!p.x_is_quantized || !(p.x.layout.element == kInt8) || p.x.layout.has_zero_point) return false;
  const Element& w = p.w.layout.element;
  return (w == kInt8 || w == integer_element(4) || w == kE2m1) && has_whole_stretches(p);
}

// `read(p)` of kSize bytes of which only `count`, perhaps none, may be touched. The rest count as zeros.
template <int64_t kSize, class Read>
QK_INLINE auto read_up_to(const uint8_t* bytes, int64_t at, int64_t count, Read read) {
  if (count - at >= kSize) return read(bytes + at);
  uint8_t padded[kSize] = {};
  if (count > at) memcpy(padded, bytes + at, count - at);
  return read(padded);
}

}  // namespace
}  // namespace qk::cpu
