// Element types, and the codecs between their codes and fp32.
//
// Every codec rounds to nearest and saturates. What a NaN becomes depends on its block's scale, so callers
// deal with NaN; here it gives an arbitrary finite element.
#pragma once

#include "formats/lanes.h"

namespace qk {

enum class ElementKind : int32_t { integer, floating, codebook };

struct Element {
  ElementKind kind;
  int32_t bits;
  float max;
  int32_t mantissa_bits = 0;  // This and the rest describe floats only.
  int32_t min_exponent = 0;   // Of the smallest normal value.
  int32_t nan_code = 0;       // 0 if the type has no NaN.
  int32_t inf_code = 0;       // 0 if the type has no Inf.
};

QK_INLINE constexpr bool operator==(const Element& a, const Element& b) {
  return a.kind == b.kind && a.bits == b.bits && a.max == b.max && a.mantissa_bits == b.mantissa_bits;
}

QK_INLINE constexpr Element integer_element(int32_t bits) {
  return {ElementKind::integer, bits, static_cast<float>((1 << (bits - 1)) - 1)};
}

constexpr Element kInt8 = integer_element(8);
constexpr Element kE4m3{ElementKind::floating, 8, 448.0f, 3, -6, 0x7F};
constexpr Element kE5m2{ElementKind::floating, 8, 57344.0f, 2, -14, 0x7F, 0x7C};
constexpr Element kE2m1{ElementKind::floating, 4, 6.0f, 1, 0};

struct NamedElement {
  const char* name;
  Element element;
};

// The same names as in qkernels/formats.py.
constexpr NamedElement kElements[] = {
    {"int8", kInt8},
    {"int7", integer_element(7)},
    {"int6", integer_element(6)},
    {"int5", integer_element(5)},
    {"int4", integer_element(4)},
    {"int3", integer_element(3)},
    {"int2", integer_element(2)},
    {"nf4", {ElementKind::codebook, 4, 1.0f}},
    {"e4m3", kE4m3},
    {"e5m2", kE5m2},
    {"e3m2", {ElementKind::floating, 6, 28.0f, 2, -2}},
    {"e2m3", {ElementKind::floating, 6, 7.5f, 3, 0}},
    {"e2m1", kE2m1},
};

// ---- Small floats

// Adding `anchor`, a power of two whose last mantissa bit is worth one step of the element's grid near
// `value`, makes the FPU do the rounding, ties to even. The sum's low bits then count the steps.
// `offset`, which must be even, is added to that count.
template <class F>
struct FloatRounding {
  Bits<F> binade;
  F anchor;
  F sum;

  QK_INLINE FloatRounding(Bits<F> magnitude, const Element& e, int32_t offset) {
    using I = Bits<F>;
    magnitude = min_of(magnitude, splat<I>(bits_of(e.max)));
    binade = max_of(magnitude & kInfBits, splat<I>((e.min_exponent + 127) << 23));
    anchor = bit_cast<F>(binade + (((23 - e.mantissa_bits) << 23) + offset));
    sum = bit_cast<F>(magnitude) + anchor;
  }
};

template <class F>
QK_INLINE F round_magnitude(Bits<F> magnitude, const Element& e) {
  const FloatRounding<F> r(magnitude, e, 0);
  return r.sum - r.anchor;
}

template <class F>
QK_INLINE F round_float(F value, const Element& e) {
  return bit_cast<F>(bits_of(round_magnitude<F>(magnitude_bits(value), e)) | (bits_of(value) & kSignBit));
}

// A code is its steps plus the codes in the binades below. The offset takes fp32's exponent bias out of
// those. `shift` is 23 less the mantissa bits, in whatever form the backend shifts by most quickly.
template <class F, class Shift>
QK_INLINE Bits<F> encode_magnitude(Bits<F> magnitude, const Element& e, Shift shift) {
  const int32_t mask = (1 << (e.bits - 1)) - 1;
  const FloatRounding<F> r(magnitude, e, -((e.min_exponent + 127) << e.mantissa_bits) & mask);
  return (bits_of(r.sum) + (r.binade >> shift)) & mask;
}

template <class F, class Shift>
QK_INLINE Bits<F> encode_float(F value, const Element& e, Shift shift) {
  return encode_magnitude<F>(magnitude_bits(value), e, shift) |
         ((bits_of(value) >> 31) & (1 << (e.bits - 1)));
}

template <class F>
QK_INLINE Bits<F> encode_float(F value, const Element& e) {
  return encode_float(value, e, 23 - e.mantissa_bits);
}

// Bits of `code` above the element's width are ignored.
template <class F>
QK_INLINE F decode_float(Bits<F> code, const Element& e) {
  using I = Bits<F>;
  const int32_t sign = 1 << (e.bits - 1);
  const I magnitude = code & (sign - 1);
  // Read as if normal, then take the implicit one out of the subnormals. No fp32 subnormal arises, which
  // would cost a microcode assist on x86.
  const F normal = bit_cast<F>((magnitude << (23 - e.mantissa_bits)) + ((e.min_exponent + 126) << 23));
  const float smallest_normal = bit_cast<float>((e.min_exponent + 127) << 23);
  I value = bits_of(min_of(normal, (normal + normal) - smallest_normal));
  if (e.inf_code != 0) {
    value = magnitude == e.inf_code ? splat<I>(kInfBits) : value;
    value = magnitude > e.inf_code ? splat<I>(kNanBits) : value;
  } else if (e.nan_code != 0) {
    value = magnitude == e.nan_code ? splat<I>(kNanBits) : value;
  }
  return bit_cast<F>((code & sign) != 0 ? value | kSignBit : value);
}

// ---- Integers

// Adding 1.5 * 2^23 rounds to an integer and leaves its two's complement in the low bits.
constexpr float kIntegerAnchor = 12582912.0f;

template <class F>
QK_INLINE F anchored_integer(F value, const Element& e) {
  return min_of(max_of(value, splat<F>(-e.max - 1.0f)), splat<F>(e.max)) + kIntegerAnchor;
}

template <class F>
QK_INLINE F round_integer(F value, const Element& e) {
  return anchored_integer(value, e) - kIntegerAnchor;
}

template <class F>
QK_INLINE Bits<F> encode_integer(F value, const Element& e) {
  return bits_of(anchored_integer(value, e)) & ((1 << e.bits) - 1);
}

// With a zero point, the same two: `code - zero_point` as a float, and the code. Rounding comes before the
// addition, or an odd zero point would send ties to odd.
template <class F>
QK_INLINE F round_integer(F value, F zero_point, const Element& e) {
  const F clamped = min_of(max_of(value, (-e.max - 1.0f) - zero_point), e.max - zero_point);
  return (clamped + kIntegerAnchor) - kIntegerAnchor;
}

template <class F>
QK_INLINE Bits<F> encode_integer(F value, F zero_point, const Element& e) {
  return bits_of(round_integer(value, zero_point, e) + (zero_point + kIntegerAnchor)) & ((1 << e.bits) - 1);
}

template <class F>
QK_INLINE F decode_integer(Bits<F> code, const Element& e) {
  const int32_t sign = 1 << (e.bits - 1);
  const Bits<F> offset = (code & (2 * sign - 1)) ^ sign;
  return bit_cast<F>(offset + (bits_of(kIntegerAnchor) - sign)) - kIntegerAnchor;
}

// ---- Codebooks

struct Codebook {
  float value[16];
  float upper[16];  // The largest fp32 that still takes this entry. The last one is unused.
};

// Midpoints need not be fp32 values. Rounding them down keeps `x > upper` exact, with ties going down.
QK_INLINE constexpr Codebook with_bounds(Codebook book) {
  for (int i = 0; i < 15; ++i) {
    const double middle = (double{book.value[i]} + double{book.value[i + 1]}) / 2;
    const float nearest = static_cast<float>(middle);
    // Three quarters of 2^-23 of a value is between 0.75 and 1.5 ulps of it: the next fp32 down.
    const double step = (nearest < 0 ? -nearest : nearest) * 0x1.8p-24;
    book.upper[i] = nearest <= middle ? nearest : static_cast<float>(nearest - step);
  }
  return book;
}

// NormalFloat4, from QLoRA (Dettmers et al., 2023). A function, so that device code can hold a copy.
QK_INLINE constexpr Codebook nf4_codebook() {
  return with_bounds({{-1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
                       -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
                       0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
                       0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.0f},
                      {}});
}

// A binary search. `upper(index)` reads Codebook::upper in whatever way suits the backend.
template <class F, class Lookup>
QK_INLINE Bits<F> encode_codebook(F value, Lookup upper) {
  Bits<F> index{};
  for (int32_t step = 8; step > 0; step /= 2) {
    index = value > upper(index + (step - 1)) ? index + step : index;
  }
  return index;
}

// ---- Any element, one value at a time: for tables and cold paths

QK_INLINE float decode_element(int32_t code, const Element& e) {
  constexpr Codebook book = nf4_codebook();
  if (e.kind == ElementKind::codebook) return book.value[code & 15];
  return e.kind == ElementKind::integer ? decode_integer<float>(code, e) : decode_float<float>(code, e);
}

}  // namespace qk
