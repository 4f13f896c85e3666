// The work and the arithmetic of TensorRT-LLM's SmoothQuant activation kernels, for host and device.
//
// They multiply by a reciprocal where qkernels divides, and round a norm's result to the input's dtype before
// quantizing it. docs/migration.md lists what differs from the original.
#pragma once

#include "problems/cast.h"

namespace qk::trtllm {

// Quantizes x times one `scale` to int8. Never empty.
struct TensorCast {
  Dense x;
  int64_t count;
  const float* scale;
  int8_t* data;
};

// Quantizes each row of x, or of its norm, to int8. `rows` is positive; `cols` may be 0.
struct RowCast {
  Dense x;
  int64_t rows, cols;
  bool has_norm;
  RowFunction norm{};             // Without a residual.
  const float* limits = nullptr;  // Optional: the least and greatest value, before rounding to x's dtype.
  const float* scale =
      nullptr;  // One multiplier. Null: each row has its own, and `row_scales` gets its inverse.
  int8_t* data = nullptr;
  float* row_scales = nullptr;
  float* row_sums = nullptr;  // Optional: of the values that were quantized.
};

// The row's multiplier. One caller for each row `writes` its scale and sum. `amax` is an integer maximum of
// magnitude_bits(), so a NaN in the row reaches the scale.
QK_INLINE float finish_row(const RowCast& p, int64_t row, int32_t amax, float sum, bool writes) {
  if (writes && p.row_sums) p.row_sums[row] = sum;
  if (p.scale) return *p.scale;
  // 1e-6, rounded to the dtype.
  const float least = p.x.dtype == DType::float32   ? 1e-6f
                      : p.x.dtype == DType::float16 ? 0x11p-24f
                                                    : 0x86p-27f;
  const float largest = bit_cast<float>(max_of(amax, bits_of(least)));
  if (writes) p.row_scales[row] = largest / 127.0f;
  return 127.0f / largest;
}

// NaN gives 0, as the GPU's conversion instruction does.
template <class F>
QK_INLINE Bits<F> encode(F value, float multiplier) {
  constexpr Element int8 = kInt8;
  const F scaled = value * multiplier;
  return encode_integer(scaled != scaled ? F{} : scaled, int8);
}

}  // namespace qk::trtllm
