// Problems that take values to codes, or codes to values.
#pragma once

#include "problems/operands.h"

namespace qk {

// fp32 entries, or bytes for powers of two. Under two levels it is the tensor's one fp32 scale.
struct GivenScale {
  const void* data = nullptr;  // Null: scales come from the values.
  bool per_block = false;
  const int8_t* zero_point = nullptr;  // Set exactly when `data` is and the layout has zero points.
  bool zero_point_per_block = false;
};

constexpr int32_t kLargestRotation = 256;

// What follows the butterflies of a rotation: 1 / sqrt(size), rounded to fp32.
QK_INLINE constexpr float rotation_factor(int32_t size) {
  float factor = 1.0f;
  for (; size >= 4; size /= 4) factor *= 0.5f;
  return size == 2 ? factor * 0x1.6a09e6p-1f : factor;
}

// Quantizes `x`, or with `values` set, fake-quantizes it. The matrix may be empty and still have scales to
// write, which are those of all-zero blocks. A block with a NaN scale has all-zero code bits, and a zero
// point of 0 unless that was given.
struct Cast {
  Layout layout;
  Dense x;
  const float* smooth = nullptr;  // [cols]; x is divided by it first.
  int32_t rotate = 1;             // Then it is rotated, in fp32, by a Hadamard of this size.
  GivenScale given;
  Parts<true> out;
  void* values = nullptr;  // In x's dtype, and either x itself or clear of it. Not with `smooth` or `rotate`.

  // Whether what is quantized differs from x.
  QK_INLINE bool transforms() const { return smooth != nullptr || rotate > 1; }
};

// Multiplies each run of `size` values by Sylvester's matrix over sqrt(size), in fp32: butterflies
// (a + b, a - b) at strides 1, 2, 4 and so on, then rotation_factor(). Never empty.
struct Hadamard {
  Dense x;
  int64_t count;  // A multiple of `size`.
  int32_t size;   // A power of two from 1 to kLargestRotation.
  void* out;      // In x's dtype, and clear of it.
};

// Never empty.
struct Dequantize {
  Quantized q;
  void* out;
  DType out_dtype;
};

// Row i of `out` is row ids[i] of q, dequantized. An id that is no row of q gives a row of NaN. The output is
// never empty, but q may have no rows.
struct Embedding {
  Quantized q;
  const void* ids;
  bool ids_are_int64;  // Otherwise int32.
  int64_t count;
  void* out;
  DType out_dtype;

  QK_INLINE int64_t id(int64_t i) const {
    return ids_are_int64 ? static_cast<const int64_t*>(ids)[i] : static_cast<const int32_t*>(ids)[i];
  }
};

// A function of each row of x, computed in fp32, whose result is quantized without being stored.
struct RowFunction {
  enum class Kind : int32_t { rms_norm, layer_norm, glu };
  Kind kind;
  Dense weight, bias;  // Norms: [cols], both optional.
  float eps = 0;       // Norms.
  // Norms: in x's dtype, clear of x. x is added to it, and the rounded sum is normalised.
  void* residual = nullptr;
  const void* up = nullptr;  // glu: activation(x) * up, in x's dtype.
  Activation activation = Activation::none;
};

// `cast` is not empty, does not transform x, and has no `values`.
struct FusedCast {
  RowFunction function;
  Cast cast;
};

}  // namespace qk
