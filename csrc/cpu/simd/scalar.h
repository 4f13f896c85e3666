// The portable path: the compiler's own 16-byte vectors and no intrinsics. It is also the description of the
// primitives that every instruction set provides. Pointers need no alignment unless it says so.
#pragma once

#include "cpu/simd/system.h"

#define QK_LANES 4
#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

constexpr Isa kIsa = Isa::scalar;

// Vector registers, which size the products' tiles.
constexpr int kRegisters = 16;

// a * b + c, with one rounding if it is fused and otherwise two.
constexpr bool kMultiplyAddIsFused = false;
QK_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }

// A store that need not read its cache line first. `p` is aligned to a vector, and other threads may see the
// value only after finish_stores().
QK_INLINE void store_past_cache(uint8_t* p, U v) { store(p, v); }
QK_INLINE void finish_stores() {}

// Narrow integers, one for each lane. Stores keep the low bits.
QK_INLINE I load_i8(const uint8_t* p) { return I{int8_t(p[0]), int8_t(p[1]), int8_t(p[2]), int8_t(p[3])}; }
QK_INLINE I load_u8(const uint8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
QK_INLINE I load_u16(const uint8_t* p) {
  return I{load<uint16_t>(p), load<uint16_t>(p + 2), load<uint16_t>(p + 4), load<uint16_t>(p + 6)};
}
QK_INLINE void store_u8(uint8_t* p, I v) {
  for (int i = 0; i < kLanes; ++i) p[i] = uint8_t(v[i]);
}
QK_INLINE void store_u16(uint8_t* p, I v) {
  for (int i = 0; i < kLanes; ++i) store(p + 2 * i, uint16_t(v[i]));
}

// Packed 4-bit codes. The bits above each code are arbitrary.
QK_INLINE I load_u4(const uint8_t* p) {
  const int32_t word = load<uint16_t>(p);
  return I{word, word >> 4, word >> 8, word >> 12};
}
// Twice as many 6-bit codes, each in the top of 16 bits. The bits below are arbitrary.
QK_INLINE UH load_upper_u6(const uint8_t* p) {
  const uint64_t word = load<uint32_t>(p) | uint64_t{load<uint16_t>(p + 4)} << 32;
  UH codes;
  for (int i = 0; i < 2 * kLanes; ++i) codes[i] = uint16_t(word >> 6 * i << 10);
  return codes;
}

QK_INLINE F load_bfloat(const uint8_t* p) { return F(U(load_u16(p)) << 16); }
QK_INLINE F load_half(const uint8_t* p) { return decode_half<F>(load_u16(p)); }
QK_INLINE F widen_halves(UH v, bool upper) { return load_half(offset(&v, upper ? 2 * kLanes : 0)); }
QK_INLINE void store_half(uint8_t* p, F v) { store_u16(p, encode_half(v)); }

// Several vectors narrowed into one. Bytes saturate at -128 and 127.
QK_INLINE U narrow_to_halves(F a, F b) {
  U joined;
  store_half(offset(&joined, 0), a), store_half(offset(&joined, 2 * kLanes), b);
  return joined;
}
QK_INLINE U saturated_bytes(H a, H b) {
  const H clamped[2] = {clamp(a, int16_t{-128}, int16_t{127}), clamp(b, int16_t{-128}, int16_t{127})};
  SignedBytes bytes;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = int8_t(clamped[i / (2 * kLanes)][i % (2 * kLanes)]);
  return U(bytes);
}
QK_INLINE U saturated_bytes(I a, I b, I c, I d) {
  const auto word = [](I v) {
    const U bytes = U(clamp(v, -128, 127)) & 0xFF;
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  };
  return U{word(a), word(b), word(c), word(d)};
}

// An e5m2 code is the top byte of an fp16. An e4m3 code moved into an fp16 means 2^-8 of its value, and that
// is what load_e4m3 returns.
QK_INLINE F load_e5m2(const uint8_t* p) { return decode_float<F>(load_u8(p), kE5m2); }
QK_INLINE F load_e4m3(const uint8_t* p) { return decode_float<F>(load_u8(p), kE4m3) * 0x1p-8f; }

// Each index is below kLanes.
QK_INLINE F permute(F v, I index) { return F{v[index[0]], v[index[1]], v[index[2]], v[index[3]]}; }

// Only the low four bits of an index count.
QK_INLINE F lookup(const Table& table, I index) {
  const auto at = [&](int lane) { return load<float>(offset(&table, 4 * (index[lane] & 15))); };
  return F{at(0), at(1), at(2), at(3)};
}

// The int8 product. A lane holds kDotDepth values, which load_dot reads, and `dot` adds each lane's products
// to its sum. If kDotIsBiased, it takes `a` as unsigned bytes, which callers make by adding 128.
constexpr int kDotDepth = 1;
constexpr bool kDotIsBiased = false;
QK_INLINE U load_dot(const uint8_t* p) { return U(load_i8(p)); }
QK_INLINE U dot(U sum, U a, U b) { return sum + a * b; }

// The product of 4-bit codes. A lane holds four bytes, those of `a` below 128 and those of `b` signed, and
// `dot_small` adds their products to a partial sum. That is the lane itself or, if kPartialsAreNarrow, its
// two halves, which take two products each and which the caller keeps within 16 bits.
constexpr bool kPartialsAreNarrow = true;
QK_INLINE U dot_small(U partial, U a, U b) {
  return U(UH(partial) + (UH(a) & 0xFF) * UH(H(UH(b) << 8) >> 8) + (UH(a) >> 8) * UH(H(b) >> 8));
}
QK_INLINE U widen_partials(U partial) { return U((I(partial << 16) >> 16) + (I(partial) >> 16)); }

// Half a vector of bytes, each in 16 bits.
QK_INLINE UH load_u8_as_u16(const uint8_t* p) { return UH{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]}; }

// Each byte of `index` is below 16, and picks one of the 16 at p.
[[maybe_unused]] __attribute__((noinline)) U load_shuffled(const uint8_t* p, U index) {
  Bytes bytes = Bytes(index);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = p[bytes[i]];
  return U(bytes);
}

// A set that defines QK_HAS_SMALL_NEIGHBOURS also has `add_small_neighbours(a, b)`: for lanes that fit 16
// bits, the sum of both alternating steps within each four lanes.
//
// A set that defines QK_HAS_BFLOAT_DOT also has `dot_bfloat(sum, a, b)`, which adds to each lane of an fp32
// sum the products of its two bf16 values. It may flush subnormals, and is used only if has_bfloat_dot().

}  // namespace
}  // namespace qk::cpu
