// From a product's sums to its output: scales, bias, activation and one rounding.
#pragma once

#include "cpu/cast/scales.h"
#include "cpu/runtime/elementwise.h"
#include "cpu/simd/activation.h"

namespace qk::cpu {
namespace {

// The multipliers of up to kLanes rows from `row` on, in a matrix that has one for each row or fewer.
F row_multipliers(const Quantized& q, int64_t row, int64_t count) {
  float multipliers[2 * kLanes] = {};
  if (q.layout.block_rows == 1) {
    read_multipliers(q, row, count, multipliers);
    return load<F>(multipliers);
  }
  const int64_t block_rows = q.layout.block_rows, first = row / block_rows;
  read_multipliers(q, first, std::min<int64_t>(kLanes, q.layout.row_blocks - first), multipliers);
  F result = splat<F>(multipliers[0]);
  for (int64_t i = (first + 1) * block_rows - row; i < count; ++i)
    result[i] = multipliers[(row + i) / block_rows - first];
  return result;
}

// For up to kLanes columns of the output, from `col` on.
class Epilogue {
 public:
  Epilogue(const Product& p, int64_t col) : p_(p), col_(col), count_(std::min<int64_t>(kLanes, p.n - col)) {
    // -0 is the one addend that changes nothing.
    bias_ = p.bias.data ? read_vector(p.bias, col, p.n) : splat<F>(-0.0f);
    if (is_exact_int8(p)) w_multipliers_ = row_multipliers(p.w, col, count_);
  }

  // Prefetches the bias, the first row of output and, for the usual weight with one for each row, the fp32
  // scales.
  static QK_INLINE void fetch(const Product& p, int64_t col) {
    if (p.bias.data) prefetch(p.bias.data, col * size_of(p.bias.dtype));
    prefetch(p.w.scale, col * sizeof(float));
    prefetch(p.out, col * size_of(p.out_dtype));
  }

  // sums[i] is output row `row + i`: fp32 sums of scaled values, or with `x_multipliers`, int32 sums of codes
  // that are too large by `compensation`.
  void write(int64_t row, int64_t rows, const U* sums, const float* x_multipliers, U compensation) const {
    const DType dtype = p_.out_dtype;
    const Activation activation = p_.activation;
    const int64_t stride = p_.n * size_of(dtype), count = count_;
    const F bias = bias_, w_multipliers = w_multipliers_;
    uint8_t* out = offset(p_.out, row * stride + col_ * size_of(dtype));
    const auto biased = [&](int64_t i) {
      return (x_multipliers ? to_float(I(sums[i] - compensation)) * (x_multipliers[i] * w_multipliers)
                            : F(sums[i])) +
             bias;
    };
    // The usual case, without the branches.
    if (dtype == DType::float32 && activation == Activation::none && count == kLanes) {
      for (int64_t i = 0; i < rows; ++i, out += stride) store(out, biased(i));
      return;
    }
    for (int64_t i = 0; i < rows; ++i, out += stride) {
      F y = activate(biased(i), activation);
      if (dtype == DType::int32) y = F(to_int32(y));
      count == kLanes ? store_values(out, dtype, y) : store_some(out, dtype, y, count);
    }
  }

 private:
  static QK_INLINE I to_int32(F y) {
    const F anchor = F((bits_of(y) & kSignBit) | bits_of(0x1p23f));
    const F rounded = magnitude_bits(y) < bits_of(0x1p23f) ? (y + anchor) - anchor : y;
    const I value = __builtin_convertvector(y != y ? F{} : clamp(rounded, -0x1p31f, 0x1.fffffep30f), I);
    return y >= 0x1p31f ? splat<I>(INT32_MAX) : value;
  }

  const Product& p_;
  int64_t col_, count_;
  F bias_, w_multipliers_ = {};
};

}  // namespace
}  // namespace qk::cpu
