// AVX2's own chunks, which take the place of chunks.h's through more specific overloads.
//
// Most are staged: their codes become fp16 in a small ring, well before they are needed. From memory,
// vcvtph2ps is one operation and a Zen 3 does two a cycle. From a register it is two operations, and a third
// for the upper 128 bits.
#pragma once

#include "cpu/gemm/microkernels/avx2_int4.h"
#include "cpu/simd/avx2_tables.h"

namespace qk::cpu {
namespace {

// ---- Codes that fit fp16
//
// `stage(codes, halves, top)` writes a chunk as fp16 values, in which a part is the eight at `place(part)`.
// It leaves a byte of 0xFF in `top` for an e4m3 NaN, which it wrote as a number.

template <class Decoder>
struct Fp8Halves : Fp8Chunk<Decoder> {
  static constexpr int place(int part) { return part % 2 * 2 + part / 2; }

  QK_INLINE void stage(const uint8_t* p, UH* halves, Bytes& top) const {
    const UH codes = load<UH>(p);
    if constexpr (std::is_same_v<Decoder, E5m2Decoder>) {
      halves[0] = codes << 8;
      halves[1] = codes & 0xFF00;
    } else {
      // Times 128, a signed byte has its sign in bits 15 and 14.
      const auto moved = [&](int16_t factors) {
        return UH(_mm256_maddubs_epi16(_mm256_set1_epi16(factors), __m256i(codes))) & 0xBFFF;
      };
      halves[0] = moved(0x0080);
      halves[1] = moved(INT16_MIN);
      top = max_of(top, Bytes(codes) | 0x80);
    }
  }
};

bool has_e4m3_nan(const uint8_t* codes, int64_t count) {
  return std::any_of(codes, codes + count, [](uint8_t code) { return (code & 0x7F) == kE4m3.nan_code; });
}

struct Fp6Halves : Fp6Chunk {
  static constexpr int place(int part) { return part; }

  QK_INLINE void stage(const uint8_t* p, UH* halves, Bytes&) const {
    halves[0] = to_halves(p, 0);
    halves[1] = to_halves(p, 1);
  }
};

// For a table whose values are all the upper byte of an fp16, as those of int4 and e2m1 are. Even lanes take
// the first 16 columns of 32, and odd lanes the rest.
struct NibbleHalves : ChunkOf<4, 8> {
  static constexpr int column(int part, int lane) {
    return part / 4 * 32 + lane % 2 * 16 + lane / 2 * 4 + part % 4;
  }
  static constexpr int place(int part) { return part % 4 * 2 + part / 4; }

  U table;

  static QK_INLINE std::optional<NibbleHalves> of(const Table& values) {
    const UH halves = UH(narrow_to_halves(values.part[0], values.part[1])) & 0xFF00;
    const I differs =
        (widen_halves(halves, false) != values.part[0]) | (widen_halves(halves, true) != values.part[1]);
    if (reduce<Sum>(differs) != 0) return std::nullopt;
    Bytes table;
    for (int i = 0; i < 32; ++i) table[i] = halves[i % 16] >> 8;
    return NibbleHalves{{}, U(table)};
  }

  QK_INLINE void stage(const uint8_t* p, UH* halves, Bytes&) const {
    const U even_bytes{0x08800080, 0x0A800280, 0x0C800480, 0x0E800680,
                       0x08800080, 0x0A800280, 0x0C800480, 0x0E800680};
    const U codes = load<U>(p);
    QK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const U values = shuffle_bytes(table, (codes >> i % 2 * 4) & 0x0F0F0F0F);
      halves[i] = UH(shuffle_bytes(values, even_bytes + i / 2 * 0x01000100));
    }
  }
};

// Blocks are multiples of kBlock columns. With kPairs they are exactly kBlock, and lanes alternate between
// two.
template <class Halves, int kBlock, bool kPairs = false>
struct StagedChunk : Halves {
  static constexpr int kLeastBlock = kBlock, kPartsPerScale = (kPairs ? 2 : 1) * kBlock / kLanes;

  static QK_INLINE F scales(const float* entry) {
    return kPairs ? F(_mm256_set1_epi64x(load<int64_t>(entry))) : F(_mm256_broadcast_ss(entry));
  }
};

// Enough to hide a multiply-add's latency.
template <class Halves, int kBlock, bool kPairs, int kM>
constexpr int kRowsAtOnce<StagedChunk<Halves, kBlock, kPairs>, kM> = kM <= 2 ? 4 : 2;

template <class Halves, int kBlock, bool kPairs, int kM, int kR>
QK_INLINE void add_products(const StagedChunk<Halves, kBlock, kPairs> chunk, const ChunkRows rows,
                            F (&sums)[kM][kR]) {
  constexpr int kParts = Halves::kParts, kCols = kParts * kLanes, kShared = chunk.kPartsPerScale;
  // Columns between a store and its loads. Any closer, and the loads wait.
  constexpr uint64_t kLead = 128;
  UH ring[2 * kLead * kR / (2 * kLanes)];
  const auto slot = [&](uint64_t col) { return opaque(ring + col % (2 * kLead) * kR / (2 * kLanes)); };
  Bytes top{};
  const uint8_t* codes[kR];
  QK_UNROLL
  for (int r = 0; r < kR; ++r) codes[r] = rows.codes + std::min<int64_t>(r, rows.count - 1) * rows.step;
  // Returns a function that stages one row's chunk.
  const auto stager = [&](uint64_t col) __attribute__((always_inline)) {
    return [&, halves = slot(col), byte = opaque(col * Halves::bits / 8)](int r)
               __attribute__((always_inline)) {
                 prefetch_near(codes[r], byte + rows.kAhead);
                 chunk.stage(codes[r] + byte, halves + r * kParts / 2, top);
               };
  };
  // Four-bit codes make enough stores to be worth spreading among the multiplies.
  constexpr bool kSpreads = Halves::bits == 4;
  const auto multiply = [&](uint64_t col, auto stage) __attribute__((always_inline)) {
    const UH* halves = slot(col);
    QK_UNROLL
    for (int first = 0; first < kParts; first += kShared) {
      const float* entry = rows.multipliers + ((col + first * kLanes) >> rows.shift);
      F unscaled[kR];
      unrolled<kShared * kR>([&](auto index) __attribute__((always_inline)) {
        constexpr int j = index / kR, r = index % kR;
        const float* x = rows.x + col + (first + j) * kLanes;
        const F values = load_half(offset(halves + r * kParts / 2, Halves::place(first + j) * 2 * kLanes));
        if constexpr (kM == 1) {
          unscaled[r] =
              in_order(j == 0 ? values * load<F>(x) : multiply_add(values, load<F>(x), unscaled[r]));
        } else {
          const F scaled = values * chunk.scales(entry + r * rows.stride);
          QK_UNROLL
          for (int i = 0; i < kM; ++i)
            sums[i][r] = in_order(multiply_add(scaled, load<F>(x + i * rows.x_stride), sums[i][r]));
        }
        const int done = first * kR + index + 1;
        if (kSpreads && done % kParts == 0) stage(done / kParts - 1);
      });
      if constexpr (kM == 1) {
        unrolled<kR>([&](auto r) __attribute__((always_inline)) {
          sums[0][r] = multiply_add(unscaled[r], chunk.scales(entry), sums[0][r]);
          advance(entry, rows.stride);
        });
      }
    }
    if constexpr (!kSpreads) unrolled<kR>(stage);
  };
  const uint64_t k = rows.k;
  for (uint64_t col = 0; col < std::min(kLead, k); col += kCols) unrolled<kR>(stager(col));
  uint64_t col = 0;
  for (; col + kLead < k; col += kCols) multiply(col, stager(col + kLead));
  for (; col < k; col += kCols) multiply(col, [](int) {});
  if (_mm256_movemask_epi8(__m256i(top == 0xFF)) == 0) return;
  // Only the rows that hold a NaN may take the plain way: which rows go together depends on the threads.
  QK_UNROLL
  for (int r = 0; r < kR; ++r) {
    if (!has_e4m3_nan(codes[r], k)) continue;
    QK_UNROLL
    for (int i = 0; i < kM; ++i) sums[i][r] = nan_of<F>();
  }
}

// ---- Any other table

// For NibbleChunk. Calls for a word's eight nibbles share most of their work.
struct PlaneLookup {
  BytePlanes planes;

  // If the words' bytes are transposed within each 128 bits.
  QK_INLINE F of_transposed(U bytes, int nibble) const {
    return planes.entries((bytes >> nibble % 2 * 4) & 0x0F0F0F0F, nibble / 2);
  }

  QK_INLINE F operator()(U words, int nibble) const {
    return of_transposed(shuffle_bytes(words, 0x0C080400 + U{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101), nibble);
  }
};

// Under one scale, the order of the columns is free, and nothing need be transposed.
struct PlaneChunk : ChunkOf<4, 8> {
  static constexpr int kPartsPerScale = 8, kLeastBlock = 64;

  static constexpr int column(int part, int lane) {
    return lane / 4 * 32 + part / 2 * 8 + lane % 4 * 2 + part % 2;
  }

  PlaneLookup lookup;

  QK_INLINE F operator()(const uint8_t* p, int part) const { return lookup.of_transposed(load<U>(p), part); }
};

// ---- Choosing

template <class Use>
QK_INLINE void with_chunk(const TableDecoder& decoder, const GemvShape& w, Use use) {
  if (w.is_integer && with_int4_chunk(w, use)) return;
  if (const auto halves = NibbleHalves::of(decoder.values); halves) {
    if (w.has_blocks_of(64)) return use(StagedChunk<NibbleHalves, 64>{*halves});
    if (w.has_blocks_of(32)) return use(StagedChunk<NibbleHalves, 32>{*halves});
    if (w.block_cols == 16) return use(StagedChunk<NibbleHalves, 16, true>{*halves});
  }
  const PlaneLookup lookup{BytePlanes(decoder.values)};
  w.has_blocks_of(64) ? use(PlaneChunk{{}, lookup}) : use(NibbleChunk<PlaneLookup>{{}, lookup});
}

template <class Halves, class Use>
QK_INLINE void with_staged(const Halves& halves, const GemvShape& w, Use use) {
  w.has_blocks_of(32) ? use(StagedChunk<Halves, 32>{halves}) : use(StagedChunk<Halves, 16>{halves});
}

template <class Use>
QK_INLINE void with_chunk(const E4m3Decoder&, const GemvShape& w, Use use) {
  with_staged(Fp8Halves<E4m3Decoder>{}, w, use);
}

template <class Use>
QK_INLINE void with_chunk(const E5m2Decoder&, const GemvShape& w, Use use) {
  with_staged(Fp8Halves<E5m2Decoder>{}, w, use);
}

template <class Use>
QK_INLINE void with_chunk(const FloatDecoder& decoder, const GemvShape& w, Use use) {
  if (Fp6Chunk::suits(decoder.element, w)) return with_staged(Fp6Halves{{{}, decoder.element}}, w, use);
  use(PlainChunk<FloatDecoder, 1>{decoder});
}

}  // namespace
}  // namespace qk::cpu
