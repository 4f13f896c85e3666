// Codes of any width from 2 to 8 bits, as one little-endian bit stream for each row.
#pragma once

#include "formats/lanes.h"

namespace qk {

// Eight codes fill whole bytes at every width: as many bytes as a code has bits.
constexpr int kOctet = 8;

// The fewest codes that fill whole bytes. A row is padded to a multiple of them.
QK_INLINE constexpr int32_t codes_per_group(int32_t bits) {
  return bits % 8 == 0 ? 1 : bits % 4 == 0 ? 2 : bits % 2 == 0 ? 4 : 8;
}

QK_INLINE constexpr int64_t packed_bytes(int64_t count, int32_t bits) {
  const int64_t spare = codes_per_group(bits) - 1;
  return ((count + spare) & ~spare) * bits / 8;
}

// `Word` is uint64_t, or a vector of them.
template <int kBits>
struct Packing {
  static_assert(2 <= kBits && kBits <= 8);

  // From eight codes, one a byte with nothing above it, to the low kBits bytes. Each step joins neighbours.
  template <class Word>
  static QK_INLINE Word pack(Word codes) {
    if constexpr (kBits == 8) return codes;
    codes = (codes & 0x00FF00FF00FF00FF) | (codes & 0xFF00FF00FF00FF00) >> (8 - kBits);
    codes = (codes & 0x0000FFFF0000FFFF) | (codes & 0xFFFF0000FFFF0000) >> (16 - 2 * kBits);
    return (codes & 0x00000000FFFFFFFF) | (codes >> 32) << 4 * kBits;
  }
};

// Calls `use` with the width as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `use` may be for the host alone.
#endif
template <int kBits = 8, class Use>
QK_INLINE auto with_bits(int32_t bits, Use use) {
  if constexpr (kBits > 2) {
    if (bits != kBits) return with_bits<kBits - 1>(bits, use);
  }
  return use(std::integral_constant<int, kBits>{});
}

// One code of a row, reading no byte that holds none of it. The bits above the code are arbitrary.
QK_INLINE int32_t code_at(const uint8_t* row, int64_t col, int32_t bits) {
  const int32_t shift = static_cast<int32_t>(col * bits % 8);
  const uint8_t* bytes = row + col * bits / 8;
  return (bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0)) >> shift;
}

}  // namespace qk
