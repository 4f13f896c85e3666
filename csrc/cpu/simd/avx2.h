// AVX2 with FMA, F16C and BMI2. scalar.h describes the primitives.
#pragma once

#include "cpu/simd/system.h"

QK_BEGIN_TARGET("avx2,bmi2,fma,f16c")

#define QK_LANES 8
#include "cpu/simd/vector.h"

// GCC makes a comparison and a blend of the general ones.
template <>
QK_INLINE qk::cpu::F qk::min_of(cpu::F a, cpu::F b) {
  return _mm256_min_ps(a, b);
}
template <>
QK_INLINE qk::cpu::F qk::max_of(cpu::F a, cpu::F b) {
  return _mm256_max_ps(a, b);
}

namespace qk::cpu {
namespace {

constexpr Isa kIsa = Isa::avx2;

constexpr int kRegisters = 16;

constexpr bool kMultiplyAddIsFused = true;
QK_INLINE F multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

QK_INLINE void store_past_cache(uint8_t* p, U v) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(p), __m256i(v));
}
QK_INLINE void finish_stores() { _mm_sfence(); }

QK_INLINE __m128i load_8_bytes(const uint8_t* p) { return _mm_cvtsi64_si128(load<int64_t>(p)); }

QK_INLINE I load_i8(const uint8_t* p) { return I(_mm256_cvtepi8_epi32(load_8_bytes(p))); }
QK_INLINE I load_u8(const uint8_t* p) { return I(_mm256_cvtepu8_epi32(load_8_bytes(p))); }
QK_INLINE I load_u16(const uint8_t* p) { return I(_mm256_cvtepu16_epi32(load<__m128i>(p))); }

// Gathers bytes to the front of each half by `bytes`, then joins the halves by `words`.
template <int kSize>
QK_INLINE void store_gathered(uint8_t* p, I v, I bytes, I words) {
  const __m256i packed =
      _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(__m256i(v), __m256i(bytes)), __m256i(words));
  kSize == 1 ? store(p, packed[0]) : store(p, _mm256_castsi256_si128(packed));
}

QK_INLINE void store_u8(uint8_t* p, I v) { store_gathered<1>(p, v, splat<I>(0x0C080400), I{0, 4}); }
QK_INLINE void store_u16(uint8_t* p, I v) {
  store_gathered<2>(p, v, I{0x05040100, 0x0D0C0908, 0, 0, 0x05040100, 0x0D0C0908}, I{0, 1, 4, 5});
}

QK_INLINE I load_u4(const uint8_t* p) {
  return I(splat<U>(load<uint32_t>(p)) >> U{0, 4, 8, 12, 16, 20, 24, 28});
}
QK_INLINE U load_shuffled(const uint8_t* p, U bytes) {
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(p)), __m256i(bytes)));
}
// Each code takes the two bytes that end with its last bit, and a multiply shifts it to the top.
QK_INLINE UH load_upper_u6(const uint8_t* p) {
  const __m256i bytes = _mm256_blend_epi32(_mm256_set1_epi64x(load<int64_t>(p)),
                                           _mm256_set1_epi64x(load<int64_t>(p + 4)), 0xF0);
  const I pairs{0x01000000, 0x02010201, 0x04030303, 0x05040504,
                0x03020202, 0x04030403, 0x06050505, 0x07060706};
  return UH(
      _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, __m256i(pairs)), _mm256_set1_epi64x(0x0001004000100004)));
}

QK_INLINE F load_bfloat(const uint8_t* p) {
  return F(load_shuffled(p, 0x01008080 + U{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000));
}
QK_INLINE F load_half(const uint8_t* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
QK_INLINE F widen_halves(UH v, bool upper) {
  return _mm256_cvtph_ps(upper ? _mm256_extracti128_si256(__m256i(v), 1)
                               : _mm256_castsi256_si128(__m256i(v)));
}
QK_INLINE void store_half(uint8_t* p, F v) { store(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

QK_INLINE F permute(F values, I index) { return _mm256_permutevar8x32_ps(values, __m256i(index)); }

QK_INLINE U narrow_to_halves(F a, F b) {
  return U(_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)));
}
QK_INLINE U saturated_bytes(H a, H b) {
  return U(_mm256_permute4x64_epi64(_mm256_packs_epi16(__m256i(a), __m256i(b)), 0xD8));
}
// Each 128 bits of the result has that half of a, b, c and d in turn.
QK_INLINE U packed_to_bytes(I a, I b, I c, I d) {
  return U(_mm256_packs_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                              _mm256_packs_epi32(__m256i(c), __m256i(d))));
}
QK_INLINE U in_column_order(U packed) { return U(permute(F(packed), I{0, 4, 1, 5, 2, 6, 3, 7})); }
QK_INLINE U saturated_bytes(I a, I b, I c, I d) { return in_column_order(packed_to_bytes(a, b, c, d)); }

QK_INLINE F load_e5m2(const uint8_t* p) {
  return _mm256_cvtph_ps(_mm_unpacklo_epi8(__m128i{}, load_8_bytes(p)));
}
// The sign lands in bits 15 and 14. Adding one to the code flips bit 14 only for NaN, so the xor clears it
// for numbers and sets it, completing an all-ones exponent, for NaN.
QK_INLINE F load_e4m3(const uint8_t* p) {
  const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(p)), 7);
  return _mm256_cvtph_ps(moved ^ (_mm_add_epi16(moved, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000)));
}

QK_INLINE F lookup(const Table& table, I index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.part[0], __m256i(index)),
                          _mm256_permutevar8x32_ps(table.part[1], __m256i(index)), F(U(index) << 28));
}

// Widened to 16 bits. vpmaddubsw would do twice the work, but it saturates on full-range input.
constexpr int kDotDepth = 2;
constexpr bool kDotIsBiased = false;
QK_INLINE U load_dot(const uint8_t* p) { return U(_mm256_cvtepi8_epi16(load<__m128i>(p))); }
QK_INLINE U dot(U sum, U a, U b) {
  sum += U(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  // Or GCC regroups an unrolled loop's additions and runs out of registers, or picks a slower order.
  asm volatile("" : "+x"(sum));
  return sum;
}

constexpr bool kPartialsAreNarrow = true;
QK_INLINE U dot_small(U partial, U a, U b) {
  partial = U(UH(partial) + UH(_mm256_maddubs_epi16(__m256i(a), __m256i(b))));
  asm volatile("" : "+x"(partial));  // As in `dot`.
  return partial;
}
QK_INLINE U widen_partials(U partial) { return U(_mm256_madd_epi16(__m256i(partial), _mm256_set1_epi16(1))); }

QK_INLINE UH load_u8_as_u16(const uint8_t* p) { return UH(_mm256_cvtepu8_epi16(load<__m128i>(p))); }

}  // namespace
}  // namespace qk::cpu
