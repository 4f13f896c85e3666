// AVX2's chunks for 4-bit integers. They need no table: a code becomes a float in two operations, zero point
// included, and no lane moves. The values come out times a power of two, which x takes back.
#pragma once

#include "cpu/gemm/microkernels/dot.h"

namespace qk::cpu {
namespace {

// A code is alone at the top of a lane after one shift, if it is the lowest of the lane's eight, or one mask,
// if it is the highest. Each pair of parts brings two other bytes to those ends.
struct Int4Words : ChunkOf<4, 8> {
  static constexpr int byte_of(int part) { return (part / 2 + part % 2 * 3) % 4; }
  static constexpr int column(int part, int lane) { return 8 * lane + 2 * byte_of(part) + part % 2; }
  static constexpr float unit(int) { return 0x1p28f; }
  static QK_INLINE F zero_point_entries(I zero_points) { return to_float(zero_points) * unit(0); }

  QK_INLINE F operator()(const uint8_t* p, int part) const {
    const U words = load<U>(p), bytes = U{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
    const uint32_t rotated = uint64_t{0x0302010003020100} >> part / 2 * 8;
    return value(part < 2 ? words : U(_mm256_shuffle_epi8(__m256i(words), __m256i(bytes + rotated))), part);
  }

  // The same, by loads that reach three bytes to either side of the chunk in place of shuffles.
  QK_INLINE F inside_row(const uint8_t* p, int part) const {
    return value(load<U>(p + byte_of(part) - part % 2 * 3), part);
  }

 private:
  static QK_INLINE F value(U words, int part) {
    return to_float(I(part % 2 ? words & 0xF0000000 : words << 28));
  }
};

// Under the exponent of 2^23, a mask leaves 2^23 + (code + 8) * unit. One exact subtraction takes off the
// rest, and the zero point with it.
struct Int4ZeroPointWords : ChunkOf<4, 8> {
  static constexpr bool kHasZeroPoints = true;
  static constexpr int column(int part, int lane) {
    return lane / 4 * 32 + part / 4 * 16 + lane % 4 * 4 + part % 4;
  }
  static constexpr float unit(int part) { return 1 << part % 4 * 4; }

  // For each zero point, what to subtract from each of four parts, as whole vectors: a broadcast would cost
  // as much as the subtraction.
  struct alignas(64) Subtrahends {
    float of[256][4][kLanes] = {};

    constexpr Subtrahends() {
      for (int i = 0; i < 256 * 4 * kLanes; ++i) {
        const int row = i / kLanes / 4, part = i / kLanes % 4;
        of[row][part][i % kLanes] = 0x1p23f + (row - 128 + 8) * (1 << 4 * part);
      }
    }
  };

  // An entry is not a float, but the offset of its row of Subtrahends from that of zero.
  static QK_INLINE F zero_point_entries(I zero_points) { return F(zero_points * int32_t{4 * sizeof(F)}); }

  static QK_INLINE const uint8_t* subtrahends(const float* entry) {
    static constexpr Subtrahends kTable;
    return offset(kTable.of[128], load<int32_t>(entry));
  }

  QK_INLINE F operator()(const uint8_t* p, int part, const uint8_t* subtrahends) const {
    const __m256i codes = __m256i(load<U>(p) ^ 0x88888888),
                  exponent = _mm256_set1_epi16(bits_of(0x1p23f) >> 16);
    const U words =
        U(part < 4 ? _mm256_unpacklo_epi16(codes, exponent) : _mm256_unpackhi_epi16(codes, exponent));
    return F(words & (0xFFFF0000 | 15u << part % 4 * 4)) - load<F>(subtrahends + part % 4 * sizeof(F));
  }
};

// Blocks are multiples of kBlock columns. At 32 the span is regular, and each half of a vector has its own
// scale.
template <class Words, int kBlock>
struct Int4Chunk : Words {
  // With more rows of x and no zero points, staging through fp16 is quicker.
  static constexpr bool kTakesOneRow = !Words::kHasZeroPoints;
  static constexpr int kLeastBlock = kBlock, kPartsPerScale = Words::kParts;

  static QK_INLINE F scales(const float* entry, I halves) {
    if constexpr (kBlock > 32) return _mm256_broadcast_ss(entry);
    return _mm256_permutevar_ps(F(_mm256_set1_epi64x(load<int64_t>(entry))), __m256i(halves));
  }
};

// For dot.h's own loop, which gives each lane its block's scale.
struct Int4Lanes : Int4Words {
  static constexpr int kLeastBlock = 8, kPartsPerScale = kParts;
};

// Enough to hide a multiply-add's latency.
template <class Words, int kBlock, int kM>
constexpr int kRowsAtOnce<Int4Chunk<Words, kBlock>, kM> = kM <= 2 ? 4 : 2;

template <class Words, int kBlock, int kM, int kR>
QK_INLINE void add_products(const Int4Chunk<Words, kBlock> chunk, const ChunkRows rows, F (&sums)[kM][kR]) {
  constexpr int kParts = Words::kParts, kCols = std::max(kBlock, kParts * kLanes), kSteps = kCols / kLanes;
  const uint8_t* codes[kR];
  QK_UNROLL
  for (int r = 0; r < kR; ++r) codes[r] = rows.codes + std::min<int64_t>(r, rows.count - 1) * rows.step;
  const I halves = lane_numbers() * kLanes >> std::min(rows.shift, 31);
  const auto multiply = [&](uint64_t col, auto is_inside) __attribute__((always_inline)) {
    const float *entry = rows.multipliers + (col >> rows.shift), *x = rows.x + col;
    const uint64_t byte = opaque(col / 2);
    const auto scales = [&](int r) { return chunk.scales(entry + r * rows.stride, halves); };
    [[maybe_unused]] const uint8_t* subtrahends[kR];
    F unscaled[kR];
    unrolled<kSteps * kR>([&](auto index) __attribute__((always_inline)) {
      constexpr int step = index / kR, r = index % kR, part = step % kParts;
      if (step == 0) prefetch_near(codes[r], byte + rows.kAhead);
      const uint8_t* w = codes[r] + byte + step / kParts * sizeof(U);
      F values;
      if constexpr (Words::kHasZeroPoints) {
        if (step == 0) subtrahends[r] = chunk.subtrahends(entry + r * rows.stride + rows.zero_points);
        values = chunk(w, part, subtrahends[r] = opaque(subtrahends[r]));
      } else {
        values = is_inside ? chunk.inside_row(w, part) : chunk(w, part);
      }
      if constexpr (kM == 1) {
        const F xs = load<F>(x + step * kLanes);
        unscaled[r] = in_order(step == 0 ? values * xs : multiply_add(values, xs, unscaled[r]));
        if (step == kSteps - 1) sums[0][r] = multiply_add(unscaled[r], scales(r), sums[0][r]);
      } else {
        values *= scales(r);
        QK_UNROLL
        for (int i = 0; i < kM; ++i)
          sums[i][r] =
              in_order(multiply_add(values, load<F>(x + i * rows.x_stride + step * kLanes), sums[i][r]));
      }
    });
  };
  const uint64_t k = rows.k;
  for (uint64_t col = 0; col < k; col += kCols) {
    if constexpr (!Words::kHasZeroPoints) {
      for (; col > 0 && col + kCols + 6 <= k; col += kCols) multiply(col, std::true_type{});
    }
    multiply(col, std::false_type{});
  }
}

// Returns whether there is one for these blocks.
template <class Use>
QK_INLINE bool with_int4_chunk(const GemvShape& w, Use use) {
  // Two chunks share a scale only if neither can run far past the row's end.
  const bool in_pairs = w.has_blocks_of(128) && w.count % 128 == 0;
  if (!w.has_zero_points) {
    if (w.x_rows > 1 || !w.has_blocks_of(32) || (!in_pairs && !w.is_regular())) return false;
    in_pairs ? use(Int4Chunk<Int4Words, 128>{}) : use(Int4Chunk<Int4Words, 32>{});
  } else if (w.has_blocks_of(64)) {
    in_pairs ? use(Int4Chunk<Int4ZeroPointWords, 128>{}) : use(Int4Chunk<Int4ZeroPointWords, 64>{});
  } else {
    use(MinusZeroPoints<Int4Lanes>{});
  }
  return true;
}

}  // namespace
}  // namespace qk::cpu
