// From a block's largest magnitude to its stored scale, and from that to the fp32 that multiplies its codes.
//
// `amax` is always an integer maximum of magnitude_bits(), so it also tells of Inf and NaN. A stored scale
// is held in 32-bit lanes: the bits of an fp32, or a byte.
#pragma once

#include "formats/format.h"

namespace qk {

QK_INLINE constexpr int64_t scale_bytes(ScaleKind kind) { return kind == ScaleKind::fp32 ? 4 : 1; }

QK_INLINE constexpr int32_t nan_scale(ScaleKind kind) {
  return kind == ScaleKind::fp32 ? kNanBits : kind == ScaleKind::e8m0 ? 0xFF : 0x7F;
}

// Under an e8m0 scale an integer code is a fixed-point number below 2: MXINT8 means code / 64.
QK_INLINE constexpr float e8m0_code_unit(const Element& e) {
  return e.kind == ElementKind::integer ? 1.0f / static_cast<float>(1 << (e.bits - 2)) : 1.0f;
}

template <class F>
QK_INLINE Bits<F> fp32_scale(Bits<F> amax, const Element& e) {
  const F scale = bit_cast<F>(amax) / e.max;
  return bits_of(amax >= kInfBits ? nan_of<F>() : scale == 0.0f ? splat<F>(1.0f) : scale);
}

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
  return amax >= kInfBits ? splat<I>(nan_scale(ScaleKind::e8m0)) : byte;
}

// The tensor's own scale above e4m3 block scales. Its floor keeps 2^-9 times it a normal fp32.
QK_INLINE float global_scale(int32_t amax, const Element& e) {
  return amax >= kInfBits ? nan_of<float>() : max_of(bit_cast<float>(amax) / (448.0f * e.max), 0x1p-117f);
}

// `amax` must leave NaNs out unless `global` is NaN: under a given tensor scale they stay in place.
template <class F>
QK_INLINE Bits<F> e4m3_scale(Bits<F> amax, const Element& e, float global) {
  constexpr Element e4m3 = kE4m3;
  if (global != global) return splat<Bits<F>>(nan_scale(ScaleKind::e4m3));
  return encode_float(max_of((bit_cast<F>(amax) / e.max) / global, splat<F>(0x1p-9f)), e4m3);
}

template <class F>
QK_INLINE Bits<F> dynamic_scale(Bits<F> amax, const Layout& layout, float global) {
  if (layout.scale == ScaleKind::fp32) return fp32_scale<F>(amax, layout.element);
  if (layout.scale == ScaleKind::e8m0) return e8m0_scale<F>(amax, layout.element, layout.rule);
  return e4m3_scale<F>(amax, layout.element, global);
}

// A given fp32 or tensor scale that is not positive and finite becomes NaN.
template <class F>
QK_INLINE F checked_scale(F given) {
  return ((given > 0.0f) & (given <= kFloatMax)) ? given : nan_of<F>();
}

// The bits of the power of two that a byte stands for. Byte 0 is 2^-127, a subnormal, and NaN's byte gives
// Inf.
template <class I>
QK_INLINE I e8m0_power(I stored) {
  return max_of(stored << 23, splat<I>(0x00400000));
}

// What a decoded code is multiplied by. `global` matters to e4m3 scales only.
template <class F>
QK_INLINE F multiplier(Bits<F> stored, const Layout& layout, float global) {
  constexpr Element e4m3 = kE4m3;
  if (layout.scale == ScaleKind::fp32) return bit_cast<F>(stored);
  if (layout.scale == ScaleKind::e4m3)
    return clamp(decode_float<F>(stored, e4m3) * global, -kFloatMax, kFloatMax);
  const F scale = stored == 0xFF ? nan_of<F>() : bit_cast<F>(e8m0_power(stored));
  return layout.element.kind == ElementKind::integer ? scale * e8m0_code_unit(layout.element) : scale;
}

// What an input is divided by. A tiny given tensor scale can make the multiplier 0, and 0 / 0 is no code.
template <class F>
QK_INLINE F divisor(F multiplier) {
  return max_of(splat<F>(0x1p-149f), multiplier);
}

}  // namespace qk
