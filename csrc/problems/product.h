// Matrix products.
#pragma once

#include "problems/operands.h"

namespace qk {

// out[m, n] = activation(x[m, k] @ w[n, k].T + bias[n]). m and n are positive; k may be 0.
struct Product {
  int64_t m, n, k;
  bool x_is_quantized;
  Dense x_dense;
  Quantized x;
  Quantized w;
  Dense bias;
  Activation activation;
  void* out;
  DType out_dtype;  // int32, rounded to even and saturated with NaN as 0, only if is_exact_int8().
  // A hint, or 0: the bytes of weights that are read before this one is read again.
  int64_t weight_traffic;
  // Null, or where the caller keeps w's scales from call to call, in the layout that a GPU's tensor cores
  // take: see cuda::swizzled_bytes(). The product writes them there unless `is_swizzled` says that one
  // already has.
  uint8_t* swizzled;
  bool is_swizzled;
};

// Sums of this many int8 products could reach 2^31.
constexpr int64_t kExactInt8Limit = 131072;

// Whether a row's values are its int8 codes times one scale.
QK_INLINE constexpr bool has_int8_rows(const Layout& layout) {
  return layout.element == integer_element(8) && layout.col_blocks == 1 && !layout.has_zero_point;
}

// Such a product is an int32 sum, then `fp32(sum) * (sx * sw) + bias` with each step rounded.
QK_INLINE constexpr bool is_exact_int8(const Product& p) {
  return p.x_is_quantized && has_int8_rows(p.x.layout) && has_int8_rows(p.w.layout);
}

// Products that do not depend on one another. Only the CPU has it.
struct ProductList {
  const Product* products;
  int64_t count;

  template <class Use>
  QK_INLINE void for_each(Use use) const {
    for (int64_t i = 0; i < count; ++i) use(products[i]);
  }
};

// The product for experts. Rows [offsets[g - 1], offsets[g]) of x, from 0 for the first group, are multiplied
// by matrix g of w and take row g of the bias. Rows from the last offset on are zeros.
//
// No caller can check offsets on a GPU without waiting for it. If they are negative, fall, or pass m, the
// whole output is NaN.
struct GroupedProduct {
  Product
      all;  // All of x and the output, which is not int32, with the first matrix of w and row of the bias.
  int64_t groups;          // It may be 0.
  const int32_t* offsets;  // [groups], on the device.
};

}  // namespace qk
