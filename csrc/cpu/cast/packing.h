// From codes that take a byte each to their packed row.
#pragma once

#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

constexpr int64_t kPackedAtOnce = sizeof(U);

// Packing is a burst of stores, so it fetches the lines for the next one.
constexpr int64_t kPackAhead = 4096;

// Packs kPackedAtOnce codes, and may overwrite kOctet bytes past them.
template <int kBits>
QK_INLINE void pack_vector(const uint8_t* codes, uint8_t* out) {
  using Octets = uint64_t __attribute__((vector_size(sizeof(U))));
  const Octets packed = Packing<kBits>::pack(load<Octets>(codes));
  prefetch<true>(out, kPackAhead);
  QK_UNROLL
  for (int j = 0; j < kPackedAtOnce / kOctet; ++j) store(out + j * kBits, packed[j]);
}

template <int kBits>
void pack_codes(uint8_t* codes, int64_t count, uint8_t* out) {
  if constexpr (kBits == 8) return void(memcpy(out, codes, count));
  constexpr int64_t kBytes = kPackedAtOnce / kOctet * kBits;
  const uint8_t *const stop = codes + count, *const end = out + packed_bytes(count, kBits);
  store(codes + count, U{});
  if constexpr (kBits == 4) {
    for (; stop - codes >= 2 * kPackedAtOnce; codes += 2 * kPackedAtOnce, out += 2 * kBytes) {
      // The multiply brings each pair of codes together in its upper byte.
      const auto pairs = [&](int j) { return H(load<UH>(codes + j * kPackedAtOnce) * 0x0110) >> 8; };
      prefetch<true>(out, kPackAhead);
      store(out, saturated_bytes(pairs(0), pairs(1)));
    }
  }
  for (; end - out >= kBytes + kOctet; codes += kPackedAtOnce, out += kBytes) pack_vector<kBits>(codes, out);
  for (int64_t left = end - out; left > 0; codes += kPackedAtOnce, left -= kBytes) {
    uint8_t last[kBytes + kOctet];
    pack_vector<kBits>(codes, last);
    copy_up_to<kBytes>(std::exchange(out, out + std::min(left, kBytes)), last, left);
  }
}

// Packs `count` codes into exactly their bytes of `out`. `codes` has room for kPackedAtOnce more.
void pack_codes(uint8_t* codes, int64_t count, int32_t bits, uint8_t* out) {
  with_bits(bits, [&](auto width) { pack_codes<width()>(codes, count, out); });
}

}  // namespace
}  // namespace qk::cpu
