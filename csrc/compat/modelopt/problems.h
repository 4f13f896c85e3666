// The work and the arithmetic of NVIDIA ModelOpt's three CUDA extensions, for host and device.
//
// ModelOpt multiplies by a reciprocal where qkernels divides, and has its own rules for zero, NaN and Inf, so
// only the element codecs are shared with the main kernels. docs/migration.md lists what differs from the
// original. Backends take these problems as they do those of problems.h; none is empty.
#pragma once

#include "formats/scale.h"
#include "problems/cast.h"

namespace qk::modelopt {

// ---- Fake quantization with a given amax

// Element i takes amax[i / run % amax_count].
struct FakeCast {
  Dense x;
  void* out;  // In x's dtype. It is either x itself or clear of it.
  int64_t count;
  const float* amax;
  int64_t amax_count, run;
  bool is_e4m3;
  float low = 0, high = 0;   // Integers: the range of codes.
  bool is_unsigned = false;  // Integers: a negative input gives NaN.
  float tiny_amax = 0;       // e4m3: an amax up to this counts as 1.
  float zero_threshold = 0;  // e4m3: smaller magnitudes give 0.
};

template <class F>
struct Factors {
  F scale, unscale;
};

template <class F>
QK_INLINE Factors<F> e4m3_factors(F amax, const FakeCast& p) {
  const F scale = 448.0f / (amax <= p.tiny_amax ? splat<F>(1.0f) : amax);
  return {scale, 1.0f / scale};
}

template <class F>
QK_INLINE F fake_e4m3(F x, const Factors<F>& f, const FakeCast& p) {
  constexpr Element e4m3 = kE4m3;
  const F scaled = x * f.scale;
  const F value = (scaled != scaled ? scaled : round_float(scaled, e4m3)) * f.unscale;
  return bit_cast<F>(magnitude_bits(x)) < p.zero_threshold ? F{} : value;
}

// An integer's value is a quotient by `scale`. So `unscale` is 1, or else the value of every element: 0 for a
// tiny amax, and NaN for a negative one.
template <class F>
QK_INLINE Factors<F> integer_factors(F amax, const FakeCast& p) {
  return {p.high / amax, amax < 0.0f ? nan_of<F>() : amax < 0x1p-24f ? F{} : splat<F>(1.0f)};
}

template <class F>
QK_INLINE F fake_integer(F x, const Factors<F>& f, const FakeCast& p) {
  const F scaled = clamp(x * f.scale, p.low, p.high);
  // Unlike round_integer(), this keeps the sign of zero and takes any width: from 2^23 up, all is whole.
  const F size = bit_cast<F>(magnitude_bits(scaled));
  const F whole = size < 0x1p23f ? (size + 0x1p23f) - 0x1p23f : size;
  const F code = bit_cast<F>(bits_of(whole) | (bits_of(scaled) & kSignBit));
  const F value = f.unscale == 1.0f ? code / f.scale : f.unscale;
  return p.is_unsigned ? (x < 0.0f ? nan_of<F>() : value) : value;
}

// ---- INT4 and NF4, two codes a byte with the even one high

// Each `block` elements have a scale. `block` is even and divides `count`.
struct Nibbles {
  bool is_nf4;
  int64_t count, block;
  const float* scales;
};

struct Pack : Nibbles {
  Dense x;
  uint8_t* data;
};

struct Unpack : Nibbles {
  const uint8_t* data;
  void* out;
  DType out_dtype;
};

// QLoRA's table to four places.
QK_INLINE constexpr Codebook short_nf4_codebook() {
  return with_bounds({{-1.0f, -0.6962f, -0.5251f, -0.3949f, -0.2844f, -0.1848f, -0.0911f, 0.0f, 0.0796f,
                       0.1609f, 0.2461f, 0.3379f, 0.4407f, 0.5626f, 0.7230f, 1.0f},
                      {}});
}

// These work in the tensor's own dtype: `narrow` rounds an fp32 to it.

// NaN, which an all-zero block's infinite scale makes, gives 15.
template <class F, class Narrow>
QK_INLINE Bits<F> encode_int4(F x, F scale, Narrow narrow) {
  const F shifted = narrow(max_of(min_of(narrow(x * scale), splat<F>(7.0f)), splat<F>(-8.0f)) + 8.0f);
  const F anchored = shifted + kIntegerAnchor;
  const Bits<F> even = bits_of(anchored) & 15;
  return shifted - (anchored - kIntegerAnchor) == 0.5f ? even + 1 : even;
}

template <class F>
QK_INLINE F decode_int4(Bits<F> code, F scale) {
  return decode_integer<F>(code ^ 8, Element{ElementKind::integer, 4, 7.0f}) / scale;
}

// ---- Fake quantization of blocks by their own amax

// Every one of ModelOpt's types is a small float to round_float(), the integers included.
struct Type {
  Element element;
  float nan_value;        // What NaN becomes.
  int32_t ties_away = 0;  // 1 if ties round away from zero.
};

constexpr Type grid(float max, int32_t mantissa_bits, int32_t min_exponent, float nan_value) {
  return {{ElementKind::floating, 8, max, mantissa_bits, min_exponent}, nan_value};
}

// In the order of ModelOpt's `Types`. E8M0, which only scales have, comes after these.
constexpr Type kTypes[] = {
    {kE4m3, __builtin_nanf("")},
    {kE5m2, __builtin_nanf("")},
    grid(127.0f, 6, 6, 0.0f),                      // INT8
    grid(7.0f, 2, 2, 7.0f),                        // E0M3
    grid(3.5f, 2, 1, 3.5f),                        // E1M2
    {grid(16.0f, 0, -2, 0.0f).element, 16.0f, 1},  // E3M0
    grid(6.0f, 1, 0, 6.0f),                        // E2M1
    grid(28.0f, 2, -2, 28.0f),                     // E3M2
    grid(7.5f, 3, 0, 7.5f),                        // E2M3
};
constexpr int64_t kE8m0Type = 9;

// Setting the last bit moves a tie just past itself, and no other value across one.
template <class F>
QK_INLINE F round_to(F value, const Type& type) {
  const F rounded = round_float(bit_cast<F>(bits_of(value) | type.ties_away), type.element);
  return value != value ? splat<F>(type.nan_value) : rounded;
}

struct BlockCast {
  Dense x;
  void* out;  // In x's dtype, and clear of it.
  int64_t rows, cols;
  int32_t block;  // 8, 16 or 32.
  Type type;
  bool e8m0_scales;
  Type scale_type;           // Unless `e8m0_scales`.
  const float* global_amax;  // Optional, and null with e8m0 scales.
  bool global_per_row;
};

// NaN does not count towards a block's amax.
template <class F>
QK_INLINE Bits<F> counted_magnitude(F x) {
  const Bits<F> size = magnitude_bits(x);
  return size > kInfBits ? Bits<F>{} : size;
}

template <class To, class From>
QK_INLINE To convert_lanes(From from) {
#ifndef __CUDACC__
  if constexpr (!std::is_arithmetic_v<From>) {
    return __builtin_convertvector(from, To);
  } else
#endif
    return static_cast<To>(from);
}

// `D` is F's lanes as doubles. `global` is ignored unless the problem has one.
template <class F, class D>
QK_INLINE Factors<F> block_factors(Bits<F> amax_bits, F global, const BlockCast& p) {
  amax_bits = min_of(amax_bits, splat<Bits<F>>(kInfBits - 1));  // Inf counts as the largest float.
  const F amax = bit_cast<F>(amax_bits), one = splat<F>(1.0f);
  const float largest = p.type.element.max;
  Factors<F> f;
  if (p.e8m0_scales) {
    const Bits<F> byte = e8m0_scale<F>(amax_bits, p.type.element, ScaleRule::rceil);
    Layout powers{};
    powers.element.kind = ElementKind::floating;
    constexpr ScaleType e8m0 = kE8m0Scale;
    powers.scale = e8m0;
    f = {multiplier<F>(254 - byte, powers, 1.0f), multiplier<F>(byte, powers, 1.0f)};
  } else if (p.global_amax == nullptr) {
    f.unscale = round_to(1.0f / (largest / amax), p.scale_type);
    f.scale = 1.0f / f.unscale;
  } else {
    const D spread = convert_lanes<D>(largest / global) * double{p.scale_type.element.max};
    const F stored = round_to(convert_lanes<F>(convert_lanes<D>(amax / largest) * spread), p.scale_type);
    const D unscale = convert_lanes<D>(stored) / spread;
    const auto usable = (global != 0.0f) & (magnitude_bits(global) < kInfBits);
    f = {usable ? convert_lanes<F>(1.0 / unscale) : one, usable ? convert_lanes<F>(unscale) : one};
  }
  // A scale that rounds to 0 zeroes its block. The cap keeps zeros from becoming 0 * Inf on the way.
  return {amax == 0.0f ? one : min_of(f.scale, splat<F>(kFloatMax)), amax == 0.0f ? one : f.unscale};
}

template <class F>
QK_INLINE F block_value(F x, const Factors<F>& f, const Type& type) {
  return round_to(x * f.scale, type) * f.unscale;
}

}  // namespace qk::modelopt
