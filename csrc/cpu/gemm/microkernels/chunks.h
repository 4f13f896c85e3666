// Decoding a whole register of codes at once, into vectors whose columns come in whatever order is cheapest.
//
// A dot product does not care about the order, so long as x is put in the same one.
#pragma once

#include "cpu/cast/decode.h"

namespace qk::cpu {
namespace {

// A chunk is the codes that one step of the gemv takes from a weight row: kParts vectors of them.
// `chunk(codes, part)` decodes one, times unit(part) and divided by factor(), and leaves it to the compiler
// to share work between the parts. `column(part, lane)` says where in the chunk a value belongs.
//
// If blocks are multiples of kLeastBlock, each lane stays in one block for kPartsPerScale parts in a row.
struct ChunkDefaults {
  static constexpr bool kTakesZeroPoints = false;  // Whether it is handed them, as floats times unit(0).
  static constexpr bool kTakesOneRow = false;      // Of x. It is then chosen, and compiled, for no more.
  static constexpr float factor() { return 1; }    // The scales make up for it.
  static constexpr float unit(int) { return 1; }   // A power of two up to 2^28. x makes up for it.
};

template <int kWidth, int kVectors>
struct ChunkOf : ChunkDefaults {
  static constexpr int bits = kWidth, kParts = kVectors, kSlack = 0;
};

template <class Decoder, int kShared>
struct PlainChunk : Decoder, ChunkDefaults {
  static constexpr int kParts = 4, kPartsPerScale = kShared, kLeastBlock = kShared * kLanes;
  static constexpr float factor() { return Decoder::kFactor; }
  static constexpr int column(int part, int lane) { return part * kLanes + lane; }

  QK_INLINE F operator()(const uint8_t* p, int part) const { return Decoder::operator()(p, part * kLanes); }
};

// FP8 goes through fp16: the even bytes and the odd ones each make a register of halves.
template <class Decoder>
struct Fp8Chunk : ChunkOf<8, 4> {
  static constexpr int kPartsPerScale = 2, kLeastBlock = 2 * kLanes;
  static constexpr float factor() { return Decoder::kFactor; }
  static constexpr int column(int part, int lane) { return part / 2 * 2 * kLanes + 2 * lane + part % 2; }

  QK_INLINE F operator()(const uint8_t* p, int part) const {
    const UH upper = part % 2 ? load<UH>(p) : load<UH>(p) << 8;
    if constexpr (std::is_same_v<Decoder, E5m2Decoder>) return widen_halves(upper & 0xFF00, part / 2);
    // As load_e4m3 in simd/avx2.h. The xor also clears the seven bits left from the lower byte.
    const UH moved = UH(H(upper) >> 1);
    return widen_halves(moved ^ ((moved + 0x80) & 0x407F), part / 2);
  }
};

// So do 6-bit floats with no NaN or Inf: their fields line up with the low bits of an fp16's exponent.
struct Fp6Chunk : ChunkOf<6, 4> {
  static constexpr int kPartsPerScale = 2, kLeastBlock = 2 * kLanes;
  static constexpr int column(int part, int lane) { return part * kLanes + lane; }

  Element element;

  static bool suits(const Element& e, const Span& span) {
    return e.bits == 6 && e.nan_code == 0 && span.has_blocks_of(kLeastBlock);
  }

  float factor() const { return std::ldexp(1.0f, 14 + element.min_exponent); }

  // Two parts.
  QK_INLINE UH to_halves(const uint8_t* p, int pair) const {
    const int16_t shift = element.mantissa_bits;
    const uint16_t fields = 0x8000 | 0x7C00 >> shift;
    return UH(H(load_upper_u6(p + pair * (2 * kLanes * bits / 8))) >> shift) & fields;
  }

  QK_INLINE F operator()(const uint8_t* p, int part) const {
    return widen_halves(to_halves(p, part / 2), part % 2);
  }
};

// Each lane keeps the eight codes that it loaded, and takes its own block's scale.
template <class Lookup>
struct NibbleChunk : ChunkOf<4, 8> {
  static constexpr int kPartsPerScale = 8, kLeastBlock = 8;

  static constexpr int column(int part, int lane) { return 8 * lane + part; }

  Lookup entries;

  QK_INLINE F operator()(const uint8_t* p, int part) const { return entries(load<U>(p), part); }
};

struct NibbleLookup {
  Table table;
  QK_INLINE F operator()(U words, int nibble) const { return lookup(table, I(words >> 4 * nibble)); }
};

// ---- Zero points, which come off before any multiply: taken from a sum, they would cancel most of it

template <class Chunk>
struct MinusZeroPoints : Chunk {
  static constexpr bool kTakesZeroPoints = true;

  QK_INLINE F operator()(const uint8_t* p, int part, F zero_points) const {
    return Chunk::operator()(p, part) - zero_points;
  }
};

// Where a whole chunk has one zero point, it comes off the table, once for all the parts.
struct ShiftedTableChunk : NibbleChunk<NibbleLookup> {
  static constexpr int kLeastBlock = kParts * kLanes;
  static constexpr bool kTakesZeroPoints = true;

  QK_INLINE F operator()(const uint8_t* p, int part, F zero_point) const {
    NibbleLookup shifted = entries;
    for (F& values : shifted.table.part) values -= zero_point;
    return shifted(load<U>(p), part);
  }
};

// ---- Choosing: an overload for each decoder calls `use` with the quickest chunk for the weight's blocks.
//
// An instruction set with chunks of its own adds overloads that are not templates over `Weight`.

// A row of the weight, and what else the choice depends on.
struct GemvShape : Span {
  bool is_integer, has_zero_points;
  int64_t block_rows, x_rows;
};

template <class Chunk, class Use>
QK_INLINE void with_any_zero_points(const Chunk& chunk, const GemvShape& w, Use use) {
  w.has_zero_points ? use(MinusZeroPoints<Chunk>{chunk}) : use(chunk);
}

template <class Weight, class Use>
QK_INLINE void with_chunk(const TableDecoder& decoder, const Weight& w, Use use) {
  const NibbleChunk<NibbleLookup> chunk{{}, {decoder.values}};
  if (w.has_zero_points && w.has_blocks_of(ShiftedTableChunk::kLeastBlock))
    return use(ShiftedTableChunk{chunk});
  with_any_zero_points(chunk, w, use);
}

// Blocks of 16 are worth more code, where a vector is that wide. Smaller ones are not.
template <class Weight, class Use>
QK_INLINE void with_chunk(const Int8Decoder& decoder, const Weight& w, Use use) {
  if constexpr (kLanes == 16) {
    if (!w.has_blocks_of(2 * kLanes))
      return with_any_zero_points(PlainChunk<Int8Decoder, 1>{decoder}, w, use);
  }
  with_any_zero_points(PlainChunk<Int8Decoder, 2>{decoder}, w, use);
}

template <class Weight, class Use>
QK_INLINE void with_chunk(const IntegerDecoder& decoder, const Weight& w, Use use) {
  with_any_zero_points(PlainChunk<IntegerDecoder, std::max(16 / kLanes, 1)>{decoder}, w, use);
}

template <class Weight, class Use>
QK_INLINE void with_chunk(const FloatDecoder& decoder, const Weight& w, Use use) {
  if (Fp6Chunk::suits(decoder.element, w)) return use(Fp6Chunk{{}, decoder.element});
  use(PlainChunk<FloatDecoder, 1>{decoder});
}

// e4m3 and e5m2.
template <class Decoder, class Weight, class Use>
QK_INLINE void with_chunk(const Decoder& decoder, const Weight& w, Use use) {
  if constexpr (kLanes == 16) {
    if (!w.has_blocks_of(2 * kLanes)) return use(PlainChunk<Decoder, 1>{decoder});
  }
  use(Fp8Chunk<Decoder>{});
}

}  // namespace
}  // namespace qk::cpu
