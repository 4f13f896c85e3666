// AVX-512 with VNNI. scalar.h describes the primitives.
#pragma once

#include "cpu/simd/system.h"

QK_BEGIN_TARGET("avx2,bmi2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

// GCC 12 takes the undefined vectors inside its own intrinsics for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#define QK_LANES 16
#define QK_HAS_BFLOAT_DOT
#define QK_HAS_SMALL_NEIGHBOURS
#include "cpu/simd/vector.h"

// GCC makes a comparison and a blend of the general ones.
template <>
QK_INLINE qk::cpu::F qk::min_of(cpu::F a, cpu::F b) {
  return _mm512_min_ps(a, b);
}
template <>
QK_INLINE qk::cpu::F qk::max_of(cpu::F a, cpu::F b) {
  return _mm512_max_ps(a, b);
}

namespace qk::cpu {
namespace {

constexpr Isa kIsa = Isa::avx512;

constexpr int kRegisters = 32;

constexpr bool kMultiplyAddIsFused = true;
QK_INLINE F multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

QK_INLINE void store_past_cache(uint8_t* p, U v) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(p), __m512i(v));
}
QK_INLINE void finish_stores() { _mm_sfence(); }

QK_INLINE I load_i8(const uint8_t* p) { return I(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
QK_INLINE I load_u8(const uint8_t* p) { return I(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
QK_INLINE I load_u16(const uint8_t* p) { return I(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
QK_INLINE void store_u8(uint8_t* p, I v) { store(p, _mm512_cvtepi32_epi8(__m512i(v))); }
QK_INLINE void store_u16(uint8_t* p, I v) { store(p, _mm512_cvtepi32_epi16(__m512i(v))); }

QK_INLINE I load_u4(const uint8_t* p) {
  const __m512i words =
      _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int32_t>(p)), 0xFF00, load<int32_t>(p + 4));
  return I(U(words) >> U{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28});
}
QK_INLINE U load_shuffled(const uint8_t* p, U bytes) {
  return U(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(p)), __m512i(bytes)));
}
QK_INLINE UH load_upper_u6(const uint8_t* p) {  // As in avx2.h, after giving each quarter its six bytes.
  const I words = I{0, 0, 0, 0, 3, 3, 3, 3, 6, 6, 6, 6, 9, 9, 9, 9} * 0x00010001 + 0x00010000 +
                  (lane_numbers() & 1) * 0x00020002;
  const __m512i bytes =
      _mm512_permutexvar_epi16(__m512i(words), _mm512_castsi256_si512(_mm256_maskz_loadu_epi32(0x3F, p)));
  const __m512i pairs =
      _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x05040504, 0x04030303, 0x02010201, 0x01000000));
  return UH(_mm512_sllv_epi16(pairs, _mm512_set1_epi64(0x0000000600040002)));
}

QK_INLINE F load_bfloat(const uint8_t* p) { return F(U(load_u16(p)) << 16); }
QK_INLINE F load_half(const uint8_t* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
QK_INLINE F widen_halves(UH v, bool upper) {
  return _mm512_cvtph_ps(upper ? _mm512_extracti64x4_epi64(__m512i(v), 1)
                               : _mm512_castsi512_si256(__m512i(v)));
}
QK_INLINE void store_half(uint8_t* p, F v) { store(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

QK_INLINE F permute(F values, I index) { return _mm512_permutexvar_ps(__m512i(index), values); }

QK_INLINE U narrow_to_halves(F a, F b) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  return U(_mm512_inserti64x4(low, _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), 1));
}
QK_INLINE U saturated_bytes(H a, H b) {
  return U(permute(F(_mm512_packs_epi16(__m512i(a), __m512i(b))),
                   I{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
}
QK_INLINE U saturated_bytes(I a, I b, I c, I d) {
  const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                           _mm512_packs_epi32(__m512i(c), __m512i(d)));
  return U(permute(F(bytes), I{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}));
}

QK_INLINE F load_e5m2(const uint8_t* p) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load<__m128i>(p)), 8));
}
QK_INLINE F load_e4m3(const uint8_t* p) {  // As in avx2.h.
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(p)), 7);
  return _mm512_cvtph_ps(moved ^
                         (_mm256_add_epi16(moved, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000)));
}

QK_INLINE F lookup(const Table& table, I index) {
  return _mm512_permutexvar_ps(__m512i(index), table.part[0]);
}

constexpr int kDotDepth = 4;
constexpr bool kDotIsBiased = true;
QK_INLINE U load_dot(const uint8_t* p) { return load<U>(p); }
QK_INLINE U dot(U sum, U a, U b) {
  // With the intrinsic, GCC copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

constexpr bool kPartialsAreNarrow = false;
QK_INLINE U dot_small(U partial, U a, U b) { return dot(partial, a, b); }
QK_INLINE U widen_partials(U partial) { return partial; }

// (value ^ flip) & mask. GCC's own choice overwrites the mask, which it must then copy each time.
QK_INLINE U flip_and_mask(U value, U flip, U mask) {
  asm("vpternlogd $0x28, %2, %1, %0" : "+v"(value) : "v"(flip), "v"(mask));
  return value;
}

QK_INLINE U add_small_neighbours(U a, U b) {
  return U(_mm512_madd_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)), _mm512_set1_epi16(1)));
}

QK_INLINE UH load_u8_as_u16(const uint8_t* p) { return UH(_mm512_cvtepu8_epi16(load<__m256i>(p))); }

QK_INLINE F dot_bfloat(F sum, U a, U b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace qk::cpu
