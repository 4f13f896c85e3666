// AVX2's chunks for 4-bit integers. They need no table: a code becomes a float in two operations, zero point
// included, and no lane moves. The values come out times a power of two, which x takes back.
#pragma once

#include "cpu/gemm/microkernels/dot.h"
#include "cpu/simd/avx2_tables.h"

namespace qk::cpu {
namespace {

constexpr int64_t kNibblesAhead = 512;  // Bytes to prefetch, in each row.

template <int kR>
struct NibbleRows {
  const uint8_t* codes[kR];
  const int8_t* zero_points[kR];
};

// ---- Two's complement as it is

// A code is alone at the top of a lane after one shift, if it is the lowest of the lane's eight, or one mask,
// if it is the highest. Each pair of parts brings two other bytes to those ends.
struct SignedNibbles : ChunkOf<4, 8> {
  static constexpr int kLeastBlock = 8, kPartsPerScale = kParts;
  static constexpr int byte_of(int part) { return (part / 2 + part % 2 * 3) % 4; }
  static constexpr int column(int part, int lane) { return 8 * lane + 2 * byte_of(part) + part % 2; }
  static constexpr float unit(int) { return 0x1p28f; }

  QK_INLINE F operator()(const uint8_t* p, int part) const {
    const U words = load<U>(p), bytes = U{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
    const uint32_t rotated = uint64_t{0x0302010003020100} >> part / 2 * 8;
    return value(part < 2 ? words : shuffle_bytes(words, bytes + rotated), part);
  }

  // The same, by loads that reach three bytes to either side of the chunk in place of shuffles.
  QK_INLINE F inside_row(const uint8_t* p, int part) const {
    return value(load<U>(p + byte_of(part) - part % 2 * 3), part);
  }

  // Adds a chunk of each row, times x, to `sums`. kStarts sets them instead.
  template <bool kStarts, bool kInsideRow, int kR>
  QK_INLINE void accumulate(const NibbleRows<kR>& rows, uint64_t byte, const float* x, uint64_t,
                            F (&sums)[kR]) const {
    unrolled<kParts * kR>([&](auto index) __attribute__((always_inline)) {
      constexpr int part = index / kR, r = index % kR;
      if (kStarts && part == 2 * r) prefetch_near(rows.codes[r], byte + kNibblesAhead);
      const uint8_t* p = rows.codes[r] + byte;
      const F values = kInsideRow ? inside_row(p, part) : (*this)(p, part);
      const F xs = load<F>(x + part * kLanes);
      sums[r] = in_order(kStarts && part == 0 ? values * xs : multiply_add(values, xs, sums[r]));
    });
  }

 private:
  static QK_INLINE F value(U words, int part) {
    return to_float(I(part % 2 ? words & 0xF0000000 : words << 28));
  }
};

// ---- With zero points

// Under the exponent of 2^23, a mask leaves 2^23 + (code + 8) * unit. One exact subtraction takes off the
// rest, and the zero point with it. It reads zero points as they are stored, to index a table.
struct OffsetNibbles : ChunkOf<4, 8> {
  static constexpr int kPlaces = 4;  // Of a nibble in 16 bits.
  static constexpr int column(int part, int lane) {
    return lane / 4 * 32 + part / 4 * 16 + lane % 4 * 4 + part % 4;
  }
  static constexpr float unit(int part) { return 1 << part % kPlaces * 4; }

  // For each zero point and place, as whole vectors: a broadcast would cost as much as the subtraction.
  struct alignas(64) Subtrahends {
    float of[256][kPlaces][kLanes] = {};

    constexpr Subtrahends() {
      for (int i = 0; i < 256 * kPlaces * kLanes; ++i) {
        const int byte = i / kLanes / kPlaces, place = i / kLanes % kPlaces;
        of[byte][place][i % kLanes] = 0x1p23f + (int8_t(byte) + 8) * (1 << 4 * place);
      }
    }
  };

  // As SignedNibbles'.
  template <bool kStarts, bool, int kR>
  QK_INLINE void accumulate(const NibbleRows<kR>& rows, uint64_t byte, const float* x, uint64_t block,
                            F (&sums)[kR]) const {
    static constexpr Subtrahends kSubtrahends;
    const __m256i exponent = _mm256_set1_epi16(bits_of(0x1p23f) >> 16);
    const float* subtrahends[kR];
    QK_UNROLL
    for (int r = 0; r < kR; ++r) subtrahends[r] = kSubtrahends.of[uint8_t(rows.zero_points[r][block])][0];
    unrolled<kParts * kR>([&](auto index) __attribute__((always_inline)) {
      constexpr int part = index / kR, r = index % kR, place = part % kPlaces;
      if (kStarts && part == 2 * r) prefetch_near(rows.codes[r], byte + kNibblesAhead);
      const __m256i biased = __m256i(load<U>(rows.codes[r] + byte) ^ 0x88888888);
      const U words = U(part < kPlaces ? _mm256_unpacklo_epi16(biased, exponent)
                                       : _mm256_unpackhi_epi16(biased, exponent));
      subtrahends[r] = opaque(subtrahends[r]);  // Or GCC keeps the vectors, and spills them.
      const F values = F(words & (0xFFFF0000 | 15u << 4 * place)) - load<F>(subtrahends[r] + place * kLanes);
      const F xs = load<F>(x + part * kLanes);
      sums[r] = in_order(kStarts && part == 0 ? values * xs : multiply_add(values, xs, sums[r]));
    });
  }
};

// ---- The loop, for one row of x. More would leave too few registers.

// Blocks are multiples of kBlock columns. At 32 the span is regular, and each half of a vector has its own
// scale.
template <class Nibbles, int kBlock>
struct Int4Chunk : Nibbles {
  static constexpr bool kTakesOneRow = true;
  static constexpr int kLeastBlock = kBlock;

  static QK_INLINE F scales(const float* entry, I halves) {
    if constexpr (kBlock > 32) return _mm256_broadcast_ss(entry);
    return _mm256_permutevar_ps(F(_mm256_set1_epi64x(load<int64_t>(entry))), __m256i(halves));
  }
};

// Enough to hide a multiply-add's latency.
template <class Nibbles, int kBlock>
constexpr int kRowsAtOnce<Int4Chunk<Nibbles, kBlock>, 1> = 4;

template <class Nibbles, int kBlock, int kR>
QK_INLINE void add_products(const Int4Chunk<Nibbles, kBlock> chunk, const ChunkRows rows, F (&sums)[1][kR]) {
  constexpr int kChunkCols = Nibbles::kParts * kLanes, kCols = std::max(kBlock, kChunkCols);
  NibbleRows<kR> nibbles{};
  QK_UNROLL
  for (int r = 0; r < kR; ++r) {
    const int64_t row = std::min<int64_t>(r, rows.count - 1);
    nibbles.codes[r] = rows.codes + row * rows.step;
    if constexpr (std::is_same_v<Nibbles, OffsetNibbles>) {
      nibbles.zero_points[r] = rows.stored_zero_points + row * rows.zero_point_step;
      prefetch_near(nibbles.zero_points[r], 128);
    }
  }
  const I halves = lane_numbers() * kLanes >> std::min(rows.shift, 31);
  const auto multiply = [&](uint64_t col, auto is_inside) __attribute__((always_inline)) {
    const uint64_t block = col >> rows.shift, byte = opaque(col / 2);
    const float* entry = rows.multipliers + block;

    F unscaled[kR];
    unrolled<kCols / kChunkCols>([&](auto i) __attribute__((always_inline)) {
      chunk.template accumulate<i == 0, decltype(is_inside)::value>(
          nibbles, byte + i * sizeof(U), rows.x + col + i * kChunkCols, block, unscaled);
    });
    QK_UNROLL
    for (int r = 0; r < kR; ++r, advance(entry, rows.stride))
      sums[0][r] = multiply_add(unscaled[r], chunk.scales(entry, halves), sums[0][r]);
  };
  const uint64_t k = rows.k;
  for (uint64_t col = 0; col < k; col += kCols) {
    if constexpr (std::is_same_v<Nibbles, SignedNibbles>) {
      for (; col > 0 && col + kCols + 6 <= k; col += kCols) multiply(col, std::true_type{});
    }
    multiply(col, std::false_type{});
  }
}

// Returns whether one of these is the quickest chunk.
template <class Use>
QK_INLINE bool with_int4_chunk(const GemvShape& w, Use use) {
  // Two chunks share a scale only if neither can run far past the row's end.
  const bool in_pairs = w.has_blocks_of(128) && w.count % 128 == 0;
  if (!w.has_zero_points) {
    if (w.x_rows > 1 || !(in_pairs || (w.has_blocks_of(32) && w.is_regular()))) return false;
    in_pairs ? use(Int4Chunk<SignedNibbles, 128>{}) : use(Int4Chunk<SignedNibbles, 32>{});
  } else if (w.x_rows == 1 && w.has_blocks_of(64) && w.is_regular() && w.block_rows == 1) {
    in_pairs ? use(Int4Chunk<OffsetNibbles, 128>{}) : use(Int4Chunk<OffsetNibbles, 64>{});
  } else {
    use(MinusZeroPoints<SignedNibbles>{});
  }
  return true;
}

}  // namespace
}  // namespace qk::cpu
