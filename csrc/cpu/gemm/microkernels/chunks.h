// Decoding a whole register of codes at once, into vectors whose columns come in whatever order is cheapest.
//
// A dot product does not care about the order, so long as x is put in the same one.
#pragma once

#include "cpu/cast/decode.h"

namespace qk::cpu {
namespace {

// A chunk is kParts vectors of codes. `chunk(codes, part)` decodes one, divided by factor(), and leaves it to
// the compiler to share work between the parts. `column(part, lane)` says where in the chunk a value belongs.
//
// If blocks are multiples of kLeastBlock, each lane stays in one block for kPartsPerScale parts in a row.
template <class Decoder, int kShared>
struct PlainChunk {
  static constexpr int kBits = Decoder::kBits, kParts = 4, kPartsPerScale = kShared,
                       kLeastBlock = kShared * kLanes;
  static constexpr float factor() { return Decoder::kFactor; }
  static constexpr int column(int part, int lane) { return part * kLanes + lane; }

  Decoder decoder;

  QK_INLINE F operator()(const uint8_t* p, int part) const { return decoder(p + part * kLanes * kBits / 8); }
};

// FP8 goes through fp16: the even bytes and the odd ones each make a register of halves.
template <class Decoder>
struct Fp8Chunk {
  static constexpr int kBits = 8, kParts = 4, kPartsPerScale = 2, kLeastBlock = 2 * kLanes;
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
struct Fp6Chunk {
  static constexpr int kBits = 6, kParts = 4, kPartsPerScale = 2, kLeastBlock = 2 * kLanes;
  static constexpr int column(int part, int lane) { return part * kLanes + lane; }

  Element element;

  static bool suits(const Element& e, const Span& span) {
    return e.kind == ElementKind::floating && e.nan_code == 0 && span.has_blocks_of(kLeastBlock);
  }

  float factor() const { return std::ldexp(1.0f, 14 + element.min_exponent); }

  // Two parts.
  QK_INLINE UH to_halves(const uint8_t* p, int pair) const {
    const int16_t shift = element.mantissa_bits;
    const uint16_t fields = 0x8000 | 0x7C00 >> shift;
    return UH(H(load_upper_u6(p + pair * (2 * kLanes * kBits / 8))) >> shift) & fields;
  }

  QK_INLINE F operator()(const uint8_t* p, int part) const {
    return widen_halves(to_halves(p, part / 2), part % 2);
  }
};

// Each lane keeps the eight codes that it loaded, and takes its own block's scale.
template <class Lookup>
struct NibbleChunk {
  static constexpr int kBits = 4, kParts = 8, kPartsPerScale = 8, kLeastBlock = 8;
  static constexpr float factor() { return 1; }
  static constexpr int column(int part, int lane) { return 8 * lane + part; }

  Lookup entries;

  QK_INLINE F operator()(const uint8_t* p, int part) const { return entries(load<U>(p), part); }
};

struct NibbleLookup {
  Table table;
  QK_INLINE F operator()(U words, int nibble) const { return lookup(table, I(words >> 4 * nibble)); }
};

// Calls `use` with the quickest chunk for the decoder's codes and the span's blocks.
template <class Decoder, class Use>
QK_INLINE void with_chunk(const Decoder& decoder, const Span& span, Use use) {
  if constexpr (std::is_same_v<Decoder, TableDecoder>) {
    use(NibbleChunk<NibbleLookup>{{decoder.values}});
  } else if constexpr (std::is_same_v<Decoder, GeneralDecoder<6>>) {
    if (Fp6Chunk::suits(decoder.element, span)) return use(Fp6Chunk{decoder.element});
    use(PlainChunk<Decoder, 1>{decoder});
  } else if constexpr (std::is_same_v<Decoder, GeneralDecoder<8>>) {
    use(PlainChunk<Decoder, 1>{decoder});
  } else {
    // Blocks of 16 are worth more code. Smaller ones are not.
    if constexpr (kLanes == 16) {
      if (!span.has_blocks_of(2 * kLanes)) return use(PlainChunk<Decoder, 1>{decoder});
    }
    if constexpr (std::is_same_v<Decoder, Int8Decoder>) {
      use(PlainChunk<Decoder, 2>{decoder});
    } else {
      use(Fp8Chunk<Decoder>{});
    }
  }
}

}  // namespace
}  // namespace qk::cpu
