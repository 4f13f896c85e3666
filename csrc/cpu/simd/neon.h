// AArch64 NEON with the dot-product extension. scalar.h describes the primitives.
#pragma once

#include "cpu/simd/system.h"

// Only the dot products go beyond the base architecture, and they ask the assembler for that themselves:
// compilers disagree on how to spell a target pragma here.

#define QK_LANES 4
#ifdef __linux__
#define QK_HAS_BFLOAT_DOT
#endif
#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

constexpr Isa kIsa = Isa::neon;

constexpr int kRegisters = 32;

constexpr bool kMultiplyAddIsFused = true;
QK_INLINE F multiply_add(F a, F b, F c) {
  return F(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

QK_INLINE void store_past_cache(uint8_t* p, U v) { store(p, v); }
QK_INLINE void finish_stores() {}

QK_INLINE uint8x8_t load_4_bytes(const uint8_t* p) {
  return vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(p)));
}
QK_INLINE uint16x4_t widen_signed(const uint8_t* p) {
  return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_4_bytes(p)))));
}

QK_INLINE I load_i8(const uint8_t* p) { return I(vmovl_s16(vreinterpret_s16_u16(widen_signed(p)))); }
QK_INLINE I load_u8(const uint8_t* p) { return I(vmovl_u16(vget_low_u16(vmovl_u8(load_4_bytes(p))))); }
QK_INLINE I load_u16(const uint8_t* p) { return I(vmovl_u16(load<uint16x4_t>(p))); }

QK_INLINE U gather_bytes(I v, U bytes) { return U(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(bytes))); }

QK_INLINE void store_u8(uint8_t* p, I v) { store(p, gather_bytes(v, U{0x0C080400})[0]); }
QK_INLINE void store_u16(uint8_t* p, I v) { store(p, vmovn_u32(uint32x4_t(v))); }

QK_INLINE I load_u4(const uint8_t* p) { return splat<I>(int32_t{load<uint16_t>(p)}) >> I{0, 4, 8, 12}; }
QK_INLINE UH load_upper_u6(const uint8_t* p) {  // As in avx2.h.
  const I bytes{load<int32_t>(p), load<uint16_t>(p + 4)};
  return UH(gather_bytes(bytes, U{0x01000000, 0x02010201, 0x04030303, 0x05040504}))
         << UH{2, 4, 6, 0, 2, 4, 6, 0};
}

QK_INLINE F from_half(uint16x4_t bits) { return F(vcvt_f32_f16(vreinterpret_f16_u16(bits))); }

QK_INLINE F load_bfloat(const uint8_t* p) { return F(U(load_u16(p)) << 16); }
QK_INLINE F load_half(const uint8_t* p) { return from_half(load<uint16x4_t>(p)); }
QK_INLINE F widen_halves(UH v, bool upper) {
  return from_half(upper ? vget_high_u16(uint16x8_t(v)) : vget_low_u16(uint16x8_t(v)));
}
QK_INLINE void store_half(uint8_t* p, F v) { store(p, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(v)))); }

QK_INLINE U narrow_to_halves(F a, F b) {
  return U(vcvt_high_f16_f32(vcvt_f16_f32(float32x4_t(a)), float32x4_t(b)));
}
QK_INLINE U saturated_bytes(H a, H b) { return U(vqmovn_high_s16(vqmovn_s16(int16x8_t(a)), int16x8_t(b))); }
QK_INLINE U saturated_bytes(I a, I b, I c, I d) {
  const auto join = [](I low, I high) {
    return H(vqmovn_high_s32(vqmovn_s32(int32x4_t(low)), int32x4_t(high)));
  };
  return saturated_bytes(join(a, b), join(c, d));
}

QK_INLINE F load_e5m2(const uint8_t* p) { return from_half(vget_low_u16(vshll_n_u8(load_4_bytes(p), 8))); }
QK_INLINE F load_e4m3(const uint8_t* p) {  // As in avx2.h.
  const uint16x4_t moved = vshl_n_u16(widen_signed(p), 7);
  return from_half(moved ^ ((moved + vdup_n_u16(0x80)) & vdup_n_u16(0x4000)));
}

QK_INLINE F permute(F values, I index) {
  return F(gather_bytes(I(values), U(index * 0x04040404 + 0x03020100)));
}
QK_INLINE F lookup(const Table& table, I index) {
  const uint8x16x4_t bytes{{uint8x16_t(table.part[0]), uint8x16_t(table.part[1]), uint8x16_t(table.part[2]),
                            uint8x16_t(table.part[3])}};
  return F(vqtbl4q_u8(bytes, uint8x16_t((index & 15) * 0x04040404 + 0x03020100)));
}

constexpr int kDotDepth = 4;
constexpr bool kDotIsBiased = false;
QK_INLINE U load_dot(const uint8_t* p) { return load<U>(p); }
QK_INLINE U dot(U sum, U a, U b) {
#ifdef __ARM_FEATURE_DOTPROD
  return U(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#else
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#endif
}

constexpr bool kPartialsAreNarrow = false;
QK_INLINE U dot_small(U partial, U a, U b) { return dot(partial, a, b); }
QK_INLINE U widen_partials(U partial) { return partial; }

QK_INLINE UH load_u8_as_u16(const uint8_t* p) { return UH(vmovl_u8(load<uint8x8_t>(p))); }
QK_INLINE U load_shuffled(const uint8_t* p, U index) { return gather_bytes(load<I>(p), index); }

#ifdef QK_HAS_BFLOAT_DOT
QK_INLINE F dot_bfloat(F sum, U a, U b) {
  asm(".arch armv8.2-a+dotprod+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#endif

}  // namespace
}  // namespace qk::cpu
