// From a block's largest magnitude or range to its stored scale, and from that to the fp32 that multiplies
// its codes.
//
// `amax` is always an integer maximum of magnitude_bits(), so it also tells of Inf and NaN. A stored scale
// is held in the low bits of a 32-bit lane.
#pragma once

#include "formats/format.h"

namespace qk {

// Under an e8m0 scale an integer code is a fixed-point number below 2: MXINT8 means code / 64.
QK_INLINE constexpr float e8m0_code_unit(const Element& e) {
  return e.kind == ElementKind::integer ? 1.0f / static_cast<float>(1 << (e.bits - 2)) : 1.0f;
}

// ---- Ratios

// Whether a type is the upper bits of an fp32.
QK_INLINE constexpr bool has_fp32_exponent(const Element& type) { return type.min_exponent == -126; }

// A positive fp32 or NaN, rounded to a scale's type. It never becomes 0, and too large a one becomes NaN.
template <class F>
QK_INLINE Bits<F> encode_scale(F scale, const Element& type) {
  using I = Bits<F>;
  if (type.bits == 32) return bits_of(scale);
  const I magnitude = min_of(magnitude_bits(scale), splat<I>(kInfBits));
  const int32_t dropped = 23 - type.mantissa_bits;
  const I code = has_fp32_exponent(type)
                     ? (magnitude + ((1 << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1)) >> dropped
                     : encode_magnitude<F>(magnitude, type, dropped);
  return code >= type.inf_code ? splat<I>(type.nan_code) : max_of(code, splat<I>(1));
}

template <class F>
QK_INLINE F decode_scale(Bits<F> stored, const Element& type) {
  if (type.bits == 32) return bit_cast<F>(stored);
  if (!has_fp32_exponent(type)) return decode_float<F>(stored, type);
  const int32_t sign = 1 << (type.bits - 1);
  const Bits<F> magnitude = (stored & (sign - 1)) << (32 - type.bits);
  return bit_cast<F>((stored & sign) != 0 ? magnitude | kSignBit : magnitude);
}

// These give a scale in fp32, for encode_scale().
template <class F>
QK_INLINE F usable_ratio(F ratio, Bits<F> amax) {
  return amax >= kInfBits ? nan_of<F>() : ratio == 0.0f ? splat<F>(1.0f) : ratio;
}

template <class F>
QK_INLINE F magnitude_ratio(Bits<F> amax, const Element& e) {
  return usable_ratio(bit_cast<F>(amax) / e.max, amax);
}

// ---- Zero points
//
// A block's range is two magnitudes: `above`, the largest among its values with a clear sign bit, and
// `below`, among the others. Either is 0 if there are none.

// The ends are halved first, so that their distance cannot overflow.
template <class F>
QK_INLINE F range_ratio(Bits<F> above, Bits<F> below, const Element& e) {
  const F half = bit_cast<F>(above) * 0.5f + bit_cast<F>(below) * 0.5f;
  return usable_ratio(half / (e.max + 0.5f), max_of(above, below));
}

// The code of zero, as a float. It is 0 under a NaN scale.
template <class F>
QK_INLINE F zero_point_of(Bits<F> below, F multiplier, const Element& e) {
  const F steps = min_of(bit_cast<F>(below) / multiplier, splat<F>(2.0f * e.max + 1.0f));
  return multiplier != multiplier ? F{} : (steps + kIntegerAnchor) - (kIntegerAnchor + e.max + 1.0f);
}

// ---- Powers of two

// Each rule is the exponent of `amax` after a bump to its mantissa. No logarithm, so nothing is rounded.
template <class F>
QK_INLINE Bits<F> e8m0_scale(Bits<F> amax, const Element& e, ScaleRule rule) {
  using I = Bits<F>;
  const int32_t largest = bits_of(e.max * e8m0_code_unit(e));
  const int32_t bump = rule == ScaleRule::floor   ? 0
                       : rule == ScaleRule::rceil ? kMantissaMask - (largest & kMantissaMask)
                       : rule == ScaleRule::even  ? 1 << (22 - e.mantissa_bits)
                                                  : kMantissaMask;
  const I finite = min_of(amax, splat<I>(kInfBits - 1));
  // Gives subnormals from 2^-127 up their implicit one. Smaller ones go negative and clamp to byte 0.
  const I normalized = finite + min_of(finite - (kMantissaMask + 1), I{});
  const I byte = clamp(((normalized + bump) >> 23) - ((largest >> 23) - 127), 0, 254);
  return amax >= kInfBits ? splat<I>(0xFF) : byte;
}

// ---- Two levels

// The tensor's own scale above its blocks'. Its floor keeps 2^-9 times it a normal fp32.
QK_INLINE float global_scale(int32_t amax, const Layout& layout) {
  const float largest = layout.scale.code.max * layout.element.max;
  return amax >= kInfBits ? nan_of<float>() : max_of(bit_cast<float>(amax) / largest, 0x1p-117f);
}

// `amax` must leave NaNs out unless `global` is NaN: under a given tensor scale they stay in place.
template <class F>
QK_INLINE Bits<F> relative_scale(Bits<F> amax, const Layout& layout, float global) {
  const Element& type = layout.scale.code;
  if (global != global) return splat<Bits<F>>(type.nan_code);
  const float least = bit_cast<float>((type.min_exponent - type.mantissa_bits + 127) << 23);
  return encode_float(max_of((bit_cast<F>(amax) / layout.element.max) / global, splat<F>(least)), type);
}

// ---- Any kind

// For a layout without zero points.
template <class F>
QK_INLINE Bits<F> dynamic_scale(Bits<F> amax, const Layout& layout, float global) {
  if (layout.scale.is_power_of_two()) return e8m0_scale<F>(amax, layout.element, layout.rule);
  if (layout.scale.is_two_level()) return relative_scale<F>(amax, layout, global);
  return encode_scale(magnitude_ratio<F>(amax, layout.element), layout.scale.code);
}

// A given fp32 or tensor scale that is not positive and finite becomes NaN.
template <class F>
QK_INLINE F checked_scale(F given) {
  return ((given > 0.0f) & (given <= kFloatMax)) ? given : nan_of<F>();
}

// What is stored for a block's given scale, which is an fp32, or a byte for a power of two.
template <class F>
QK_INLINE Bits<F> given_scale(Bits<F> given, const ScaleType& type) {
  return type.is_power_of_two() ? given : encode_scale(checked_scale(bit_cast<F>(given)), type.code);
}

// The bits of the power of two that a byte stands for. Byte 0 is 2^-127, a subnormal, and NaN's byte gives
// Inf.
template <class I>
QK_INLINE I e8m0_power(I stored) {
  return max_of(stored << 23, splat<I>(0x00400000));
}

// What a decoded code is multiplied by. `global` matters to two levels only.
template <class F>
QK_INLINE F multiplier(Bits<F> stored, const Layout& layout, float global) {
  if (layout.scale.kind == ScaleKind::ratio) return decode_scale<F>(stored, layout.scale.code);
  if (layout.scale.is_two_level())
    return clamp(decode_float<F>(stored, layout.scale.code) * global, -kFloatMax, kFloatMax);
  const F scale = stored == 0xFF ? nan_of<F>() : bit_cast<F>(e8m0_power(stored));
  return layout.element.kind == ElementKind::integer ? scale * e8m0_code_unit(layout.element) : scale;
}

// What an input is divided by. A tiny given tensor scale can make the multiplier 0, and 0 / 0 is no code.
template <class F>
QK_INLINE F divisor(F multiplier) {
  return max_of(splat<F>(0x1p-149f), multiplier);
}

}  // namespace qk
