// N values and their scale, to packed codes or to the values that those codes stand for.
#pragma once

#include <cuda_fp8.h>

#include "cuda/cast/scales.cuh"
#include "cuda/common/dense.cuh"

namespace qk::cuda {

template <int N>
struct Floats {
  float at[N];
};

// `peak` is the largest of magnitude_bits(), and unlike `range` always counts NaN.
struct Magnitude {
  int32_t peak;
  Range range;
};

__device__ __forceinline__ Magnitude larger(Magnitude a, Magnitude b) {
  return {max_of(a.peak, b.peak),
          {max_of(a.range.above, b.range.above), max_of(a.range.below, b.range.below)}};
}

template <int N>
__device__ __forceinline__ Magnitude magnitude_of(const Floats<N>& values, const Cast& cast) {
  // A sum of magnitudes is NaN only if one of them is. Unlike masking and an integer maximum, this gives half
  // of the work to the FMA pipe, which is twice as wide as the integer one.
  float largest = 0.0f, sum = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += fabsf(values.at[i]);
  if (cast.layout.has_zero_point) {
    float least = 0.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      largest = fmaxf(largest, values.at[i]);
      least = fminf(least, values.at[i]);
    }
    const Range range{magnitude_bits(largest), magnitude_bits(least)};
    if (sum == sum) return {max_of(range.above, range.below), range};
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values.at[i]));
    if (sum == sum) return {bits_of(largest), {bits_of(largest), 0}};
  }
  if (nan_spoils_block(cast)) return {kNanBits, {kNanBits, 0}};
  // The scale is given, and only one of two levels still needs the largest magnitude.
  largest = 0.0f;  // Again, as fmaxf need not skip a signalling NaN.
#pragma unroll
  for (int i = 0; i < N; ++i) largest = max_of(fabsf(values.at[i]), largest);
  return {kNanBits, {bits_of(largest), 0}};
}

template <int N>
__device__ __forceinline__ void divide(Floats<N>& values, const Scale& scale, int32_t peak,
                                       const ScaleType& type) {
  if (scale.must_prepare(peak)) {
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = scale.prepare(values.at[i]);
  }
  if (type.is_power_of_two()) {  // The reciprocal of a power of two is exact.
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] *= scale.reciprocal;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = scale.divide(values.at[i]);
  }
}

// ---- One quotient

__device__ __forceinline__ float power_of_two(int32_t exponent) {
  return bit_cast<float>((exponent + 127) << 23);
}

__device__ __forceinline__ int32_t nearest_entry(float quotient) {
  // Saturating also turns NaN into 0.
  const float position = __saturatef(fmaf(quotient, 0.5f, 0.5f));
  const int32_t index = bits_of(fmaf(position, kCells - 1, kIntegerAnchor)) - bits_of(kIntegerAnchor);
  const Cell cell = shared_memory<CastShared>()->cells[index];
  return cell.entry + (quotient > cell.upper);
}

// FloatRounding's method in float instructions. In its integer ones, which a GPU issues at half the rate, a
// 4-bit cast could not keep up with memory.
__device__ __forceinline__ float round_magnitude(float quotient, const Element& e) {
  const float magnitude = fminf(fabsf(quotient), e.max);
  const float binade = fmaxf(bit_cast<float>(bits_of(magnitude) & kInfBits), power_of_two(e.min_exponent));
  const float to_anchor = power_of_two(23 - e.mantissa_bits);
  return fmaf(binade, -to_anchor, fmaf(binade, to_anchor, magnitude));
}

// With the element's least exponent moved onto fp32's, its code is the top of the fp32, subnormal or not.
// Unlike a CPU, a GPU multiplies subnormals at full speed.
__device__ __forceinline__ int32_t encode_small_float(float quotient, const Element& e) {
  const uint32_t aligned = bits_of(round_magnitude(quotient, e) * power_of_two(-126 - e.min_exponent));
  const int32_t code =
      (aligned >> (23 - e.mantissa_bits)) + (bit_cast<uint32_t>(quotient) >> 31 << (e.bits - 1));
  return e.nan_code != 0 && quotient != quotient ? e.nan_code : code;
}

// The ways to round a quotient. `offset` is an integer with a zero point.
enum class Codec { integer, offset, floating, codebook };

template <Codec kCodec>
__device__ __forceinline__ int32_t encode(float quotient, float zero_point, const Element& e) {
  if constexpr (kCodec == Codec::integer) return encode_integer(quotient, e);
  if constexpr (kCodec == Codec::offset) return encode_integer(quotient, zero_point, e);
  if constexpr (kCodec == Codec::floating) return encode_small_float(quotient, e);
  if constexpr (kCodec == Codec::codebook) return nearest_entry(quotient);
}

// The nearest element, less the zero point.
template <Codec kCodec>
__device__ __forceinline__ float round_to(float quotient, float zero_point, const Element& e) {
  if constexpr (kCodec == Codec::integer) return round_integer(quotient, e);
  if constexpr (kCodec == Codec::offset) return round_integer(quotient, zero_point, e);
  if constexpr (kCodec == Codec::floating) return copysignf(round_magnitude(quotient, e), quotient);
  if constexpr (kCodec == Codec::codebook) {
    return shared_memory<CastShared>()->entries[nearest_entry(quotient)];
  }
}

// Calls `f` with the layout's codec as a constant.
template <class F>
__device__ __forceinline__ void with_codec(const Layout& layout, F f) {
  const ElementKind kind = layout.element.kind;
  if (layout.has_zero_point) return f(std::integral_constant<Codec, Codec::offset>{});
  if (kind == ElementKind::integer) return f(std::integral_constant<Codec, Codec::integer>{});
  if (kind == ElementKind::floating) return f(std::integral_constant<Codec, Codec::floating>{});
  return f(std::integral_constant<Codec, Codec::codebook>{});
}

// ---- FP8 in hardware, from sm_89: `cvt.rn.satfinite` rounds ties to even, saturates Inf and keeps NaN

template <class F>
__device__ __forceinline__ bool with_hardware_fp8(const Element& e, F f) {
  if (compiled_arch() < 89 || e.kind != ElementKind::floating || e.bits != 8) return false;
  constexpr Element e4m3 = kE4m3, e5m2 = kE5m2;
  if (e == e4m3) {
    f(std::integral_constant<__nv_fp8_interpretation_t, __NV_E4M3>{});
  } else if (e == e5m2) {
    f(std::integral_constant<__nv_fp8_interpretation_t, __NV_E5M2>{});
  } else {
    return false;
  }
  return true;
}

// ---- N quotients

// Codes in the order they are stored: the first in the lowest bits.
template <int N>
struct Packed {
  uint32_t words[(N + 3) / 4];
};

template <int kBits, int N>
__device__ __forceinline__ Packed<N> pack_codes(const int32_t (&codes)[N]) {
  Packed<N> packed{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int word = i * kBits / 32, shift = i * kBits % 32;
    const uint32_t code = codes[i];
    packed.words[word] += code << shift;  // A sum, to be one multiply-add.
    if (shift + kBits > 32) packed.words[word + 1] += code >> (32 - shift);
  }
  return packed;
}

// A NaN gets the NaN code. Without one it gets any, as its block is to be zeroed.
template <int N>
__device__ __forceinline__ Packed<N> encode_all(const Floats<N>& quotients, float zero_point,
                                                const Layout& layout) {
  const Element& e = layout.element;
  Packed<N> packed{};
  const auto convert = [&](auto type) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float2 pair{quotients.at[i], quotients.at[i + 1]};
      packed.words[i / 4] |= uint32_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, type.value)}
                             << i % 4 * 8;
    }
  };
  if (with_hardware_fp8(e, convert)) return packed;

  int32_t codes[N];
  with_codec(layout, [&](auto codec) {
#pragma unroll
    for (int i = 0; i < N; ++i) codes[i] = encode<codec.value>(quotients.at[i], zero_point, e);
  });
  return with_bits(e.bits, [&](auto bits) { return pack_codes<bits.value>(codes); });
}

// Replaces each quotient with its nearest element less the zero point, and leaves NaN, which `peak` says
// whether to look for.
template <int N>
__device__ __forceinline__ void round_all(Floats<N>& quotients, int32_t peak, float zero_point,
                                          const Layout& layout) {
  const Element& e = layout.element;
  const auto convert = [&](auto type) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const auto codes =
          __nv_cvt_float2_to_fp8x2({quotients.at[i], quotients.at[i + 1]}, __NV_SATFINITE, type.value);
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, type.value));
      quotients.at[i] = pair.x;
      quotients.at[i + 1] = pair.y;
    }
  };
  if (with_hardware_fp8(e, convert)) return;

  uint32_t nans = 0;
  if (peak > kInfBits) {
#pragma unroll
    for (int i = 0; i < N; ++i) nans |= uint32_t{quotients.at[i] != quotients.at[i]} << i;
  }
  with_codec(layout, [&](auto codec) {
#pragma unroll
    for (int i = 0; i < N; ++i) quotients.at[i] = round_to<codec.value>(quotients.at[i], zero_point, e);
  });
  if (nans != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) quotients.at[i] = nans >> i & 1 ? nan_of<float>() : quotients.at[i];
  }
}

}  // namespace qk::cuda
