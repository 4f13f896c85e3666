// AVX2's own NF4 encoder, which searches for a whole group at once in 16-bit fixed point.
//
// Truncating to fixed point keeps the order of a value and a bound unless it makes them equal. That happens
// to about one group in a hundred, which is then searched in fp32.
#pragma once

#include "cpu/cast/encode.h"
#include "cpu/simd/avx2_tables.h"

namespace qk::cpu {
namespace {

// [-1, 1) is cut into 32 cells, each narrower than the gap between two bounds. So a value's cell gives its
// entry or the one below.
struct Nf4Cells {
  static constexpr float kUnit = 0x1p15f;
  static constexpr int kCellShift = 11;
  static constexpr float kTop = 0.9375f;  // Past the last bound, and short of the one that stands for none.

  WordTable upper;
  ByteTable positive, negative;  // The bounds below each cell, by the low four bits of its number.

  constexpr explicit Nf4Cells(const Codebook& book) {
    const auto bound = [&](int i) { return i < 15 ? static_cast<int>(book.upper[i] * kUnit) : INT16_MAX; };
    for (int i = 0; i < 16; ++i) upper.set(i, bound(i));
    for (int cell = -16, below = 0; cell < 16; ++cell) {
      while (bound(below) < cell * (1 << kCellShift)) ++below;
      (cell < 0 ? negative : positive).set(cell & 15, below);
    }
  }
};

struct Nf4ByteEncoder : Nf4Encoder {
  using Nf4Encoder::encode;
  using Nf4Encoder::round;

  BytePlanes planes{values};
  Table split_values{alternate_lanes<0>(values.part[0], values.part[1]),
                     alternate_lanes<1>(values.part[0], values.part[1])};

  QK_INLINE U encode(const Group& group) const { return in_column_order(packed_indices(group)); }

  QK_INLINE void round(Group& group) const {
    const U indices = packed_indices(group);
    QK_UNROLL
    for (int j = 0; j < kGroupVectors; ++j) group[j] = planes.entries(indices, j);
  }

  // In the order of packed_to_bytes(), which BytePlanes undoes.
  QK_INLINE U packed_indices(const Group& group) const {
    static constexpr Nf4Cells kCells(nf4_codebook());
    // A value that is too negative saturates, in the conversion or in the packing.
    const auto fixed = [&](int j) {
      return _mm256_cvttps_epi32(min_of(group[j], splat<F>(Nf4Cells::kTop)) * Nf4Cells::kUnit);
    };
    const auto to_bytes = [](H a, H b) { return Bytes(_mm256_packs_epi16(__m256i(a), __m256i(b))); };
    const H first = H(_mm256_packs_epi32(fixed(0), fixed(1))),
            second = H(_mm256_packs_epi32(fixed(2), fixed(3)));
    const U cells = U(to_bytes(first >> Nf4Cells::kCellShift, second >> Nf4Cells::kCellShift));
    const U guess = U(kCells.positive[cells] | kCells.negative[cells ^ 0x80808080]);
    const H first_bounds = H(kCells.upper.entries(guess, 0)),
            second_bounds = H(kCells.upper.entries(guess, 1));
    const H ties = (first == first_bounds) | (second == second_bounds);
    if (__builtin_expect(_mm256_movemask_epi8(__m256i(ties)) != 0, 0)) {
      return packed_to_bytes(encode(group[0]), encode(group[1]), encode(group[2]), encode(group[3]));
    }
    return U(Bytes(guess) - to_bytes(first > first_bounds, second > second_bounds));
  }
};

template <class Use>
QK_INLINE auto with_quickest(const Nf4Encoder& encoder, Use use) {
  return use(Nf4ByteEncoder{encoder});
}

// Under one scale, it is less work to scale and narrow the table's 16 values than the group's 32, and need
// not wait for the search.
template <DType kDtype, std::enable_if_t<size_of(kDtype) == 2, bool> = true>
QK_INLINE Stored<kDtype> stored_values(const Nf4ByteEncoder& encoder, Group& v, const Group& multipliers,
                                       bool is_uncorrected) {
  const F scale = multipliers[0];
  if (__builtin_expect(I(scale)[0] != I(multipliers[kGroupVectors - 1])[0], 0))
    return stored_values<kDtype, Nf4ByteEncoder>(encoder, v, multipliers, is_uncorrected);
  // Entries go in, and indices come out, in the order of the GroupLayout.
  constexpr bool kSplits = kDtype == DType::bfloat16;
  const Table& values = kSplits ? encoder.split_values : encoder.values;
  const WordTable table =
      WordTable::of(narrowed<kDtype>(values.part[0] * scale, values.part[1] * scale, is_uncorrected));
  const U packed = encoder.packed_indices(v);
  const U indices = kSplits ? shuffle_bytes(packed, 0x05010400 + U{0, 2, 8, 10, 0, 2, 8, 10} * 0x01010101)
                            : U(permute(F(packed), I{0, 4, 2, 6, 1, 5, 3, 7}));
  return {U(table.entries(indices, 0)), U(table.entries(indices, 1))};
}

}  // namespace
}  // namespace qk::cpu
