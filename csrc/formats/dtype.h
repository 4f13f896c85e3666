// The unquantized types that kernels read and write.
#pragma once

#include "formats/element.h"

namespace qk {

// int32 is only ever the output of an int8 product.
enum class DType : int32_t { float32, float16, bfloat16, int32 };

QK_INLINE constexpr int64_t size_of(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 4;
}

QK_INLINE constexpr float finite_max(DType dtype) {
  return dtype == DType::float16 ? 65504.0f : dtype == DType::bfloat16 ? 0x1.fep127f : kFloatMax;
}

// The conversions round ties to even and overflow to Inf, like the hardware's. Backends use their own
// instructions where they have them.

// A limit of 2^16 has Inf's code, so "saturating" at it is overflowing.
QK_INLINE constexpr Element half_element() {
  return {ElementKind::floating, 16, 65536.0f, 10, -14, 0x7E00, 0x7C00};
}

template <class F>
QK_INLINE Bits<F> encode_half(F value) {
  return value != value ? splat<Bits<F>>(half_element().nan_code) : encode_float(value, half_element());
}

template <class F>
QK_INLINE F decode_half(Bits<F> code) {
  return decode_float<F>(code, half_element());
}

// The code is in the low 16 bits; the sign fills the rest.
template <class F>
QK_INLINE Bits<F> encode_bfloat(F value) {
  // A NaN must have no bits in its lower half, where they could carry.
  const Bits<F> bits = bits_of(value != value ? nan_of<F>() : value);
  return (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16;
}

QK_INLINE float decode_bfloat(uint16_t code) { return bit_cast<float>(uint32_t{code} << 16); }

}  // namespace qk
