// A product's operands as rows of 32-bit words, which is all that its kernels know of them.
//
// A word is one fp32 value or, in an exact int8 product, kDotDepth codes.
#pragma once

#include "cpu/cast/decode.h"

namespace qk::cpu {
namespace {

constexpr int64_t kDotBytes = kDotDepth * kLanes;
constexpr uint32_t kDotBias = kDotIsBiased ? 0x80808080 : 0;

// Where `dot` is a multiply and an add, the gemm pairs each word with the one kLanes on, and takes
// x w + x' w' as (x + w')(x' + w) - x x' - w w' (Winograd, 1968). The last two terms are found once for each
// row. That trades half the multiplies for additions, which more of a core's ports can do.
constexpr bool kDotIsPaired = kDotDepth < 4;

QK_INLINE U add_words(U a, U b) { return kDotDepth == 2 ? U(UH(a) + UH(b)) : a + b; }

// As load_dot, with zeros after `count` codes.
U load_dot_some(const uint8_t* codes, int64_t count, uint8_t bias = 0) {
  uint8_t bytes[kDotBytes] = {};
  for (int64_t i = 0; i < count; ++i) bytes[i] = codes[i] ^ bias;
  return load_dot(bytes);
}

// `count` int8 codes as words, then zeros to the end of a vector. `bias` is 0 or kDotBias.
QK_INLINE void read_int8_words(const uint8_t* codes, int64_t count, uint32_t bias, uint32_t* words) {
  int64_t i = 0;
  for (; i + kDotBytes <= count; i += kDotBytes, words += kLanes) store(words, load_dot(codes + i) ^ bias);
  if (i < count) store(words, load_dot_some(codes + i, count - i, uint8_t(bias)));
}

// As read_int8_words, but to the end of a pair of vectors. Returns `compensation` plus lane sums of the
// products within each pair.
QK_INLINE U read_paired_words(const uint8_t* codes, int64_t count, uint32_t* words, U compensation) {
  const auto write = [&](const uint8_t* from) {
    const U first = load_dot(from), second = load_dot(from + kDotBytes);
    store(words, first), store(words + kLanes, second);
    compensation = dot(compensation, first, second);
  };
  int64_t i = 0;
  for (; i + 2 * kDotBytes <= count; i += 2 * kDotBytes, words += 2 * kLanes) write(codes + i);
  if (i < count) {
    uint8_t last[2 * kDotBytes] = {};
    memcpy(last, codes + i, count - i);
    write(last);
  }
  return compensation;
}

// Lane sums of what the bias adds to a product with these codes as the other, signed operand.
QK_INLINE U bias_compensation(const uint8_t* codes, int64_t count) {
  U sums[2] = {};
  if constexpr (kDotIsBiased) {
    int64_t i = 0;
    for (; i + 2 * kDotBytes <= count; i += 2 * kDotBytes) {
      QK_UNROLL
      for (int j = 0; j < 2; ++j)
        sums[j] = dot(sums[j], splat<U>(kDotBias), load_dot(codes + i + j * kDotBytes));
    }
    if (i + kDotBytes <= count)
      sums[0] = dot(sums[0], splat<U>(kDotBias), load_dot(codes + i)), i += kDotBytes;
    if (i < count) sums[1] = dot(sums[1], splat<U>(kDotBias), load_dot_some(codes + i, count - i));
  }
  return sums[0] + sums[1];
}

// The left operand of a product that is not exact.
class FloatRows {
 public:
  explicit FloatRows(const Product& p) : p_(p), reader_(p.x) {}

  static ScaleBuffers scale_buffers(const Product& p, int64_t cols, int64_t workers, Arena& arena) {
    return p.x_is_quantized ? ScaleBuffers(p.x.layout, cols, workers, arena) : ScaleBuffers();
  }

  // Columns [col, col + count) of a row, then zeros to the end of a vector.
  void read(int64_t row, int64_t col, int64_t count, SpanScales scales, float* out) const {
    if (!p_.x_is_quantized) return read_row(p_.x_dense, row * p_.k + col, count, out);
    reader_.read(row, Span(p_.x.layout, col, count), kFloatMax, scales, out, count);
  }

 private:
  const Product& p_;
  Reader reader_;
};

}  // namespace
}  // namespace qk::cpu
