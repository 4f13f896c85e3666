// Tables of 16 entries for vpshufb, which looks up 32 bytes at once where `lookup` takes 8 floats in 6 steps.
#pragma once

#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

// Within each 128 bits. An index of 128 or more gives zero.
QK_INLINE U shuffle_bytes(U table, U index) { return U(_mm256_shuffle_epi8(__m256i(table), __m256i(index))); }

// Sixteen bytes, twice over.
struct ByteTable {
  uint8_t bytes[32] = {};

  constexpr void set(int index, uint8_t value) { bytes[index] = bytes[index + 16] = value; }
  QK_INLINE __m256i operator[](U indices) const { return __m256i(shuffle_bytes(load<U>(bytes), indices)); }
};

// Entries of two bytes, as a table for each byte.
struct WordTable {
  ByteTable low, high;

  static QK_INLINE WordTable of(U words) {
    const __m256i bytes = __m256i(shuffle_bytes(words, 0x06040200 + U{0, 8, 1, 9, 0, 8, 1, 9} * 0x01010101));
    WordTable table;
    store(table.low.bytes, _mm256_permute4x64_epi64(bytes, 0x88));
    store(table.high.bytes, _mm256_permute4x64_epi64(bytes, 0xDD));
    return table;
  }

  constexpr void set(int index, uint16_t value) { low.set(index, value & 0xFF), high.set(index, value >> 8); }

  // For the first (0) or last (1) eight indices of each 128 bits.
  QK_INLINE __m256i entries(U indices, int half) const {
    return half ? _mm256_unpackhi_epi8(low[indices], high[indices])
                : _mm256_unpacklo_epi8(low[indices], high[indices]);
  }
};

class BytePlanes {
 public:
  QK_INLINE explicit BytePlanes(const Table& table) : low_(half_of(table, 0)), high_(half_of(table, 16)) {}

  // For a quarter of the indices of each 128 bits. Calls for all four share most of their work.
  QK_INLINE F entries(U indices, int quarter) const {
    const __m256i low = low_.entries(indices, quarter / 2), high = high_.entries(indices, quarter / 2);
    return F(quarter % 2 ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high));
  }

 private:
  static QK_INLINE WordTable half_of(const Table& table, int shift) {
    const auto words = [&](int part) { return __m256i(U(table.part[part]) >> shift & 0xFFFF); };
    return WordTable::of(U(_mm256_permute4x64_epi64(_mm256_packus_epi32(words(0), words(1)), 0xD8)));
  }

  WordTable low_, high_;
};

}  // namespace
}  // namespace qk::cpu
