// The innermost loop of the gemm for block-scaled operands. It is tile.h's, with a stop after each
// stretch to scale its sums. AVX-512 takes half a tile at a time, to keep the fp32 totals in registers too.
// Elsewhere the integer sums fill the registers, and the totals live in L1.
#pragma once

#include "cpu/gemm/blocks.h"
#include "cpu/gemm/microkernels/tile.h"

namespace qk::cpu {
namespace {

constexpr bool kKeepsTotals = kLanes == 16;
constexpr int kBlockRows = kKeepsTotals ? kTileRows / 2 : kTileRows, kBlockVectors = kTileVectors<true>;

struct BlockTile {
  // Each stretch is [word][row], then each row's multiplier, then what is to be added to its sums: minus the
  // sum of its codes, and times the bias unless there are zero points. Floats use neither.
  const uint32_t* x;
  const uint32_t* w;  // Biased codes.
  int64_t w_stride;
  const float* multipliers;  // One for each of a weight row's blocks.
  int64_t multiplier_stride;
  int64_t zero_points;  // How far past its multiplier a biased zero point is.
  int64_t units, units_per_stretch;
  int64_t stretches_per_block, stretches_left;  // Of the weight's blocks, and of the first of them.
  F* sums;                                      // [kBlockRows][kBlockVectors].
  Lines input;                                  // Moves on two steps for each stretch.
};

// A unit is kUnit columns, which is no more than a narrow sum holds.
template <class Codes, int kUnit, bool kIsOneUnit, bool kZeroPoints, int kVectors>
__attribute__((noinline)) void multiply_block_tile(const BlockTile& tile) {
  constexpr int kWords = kUnit / Codes::kDepth, kHalf = kBlockRows / 2;
  const int64_t stride = tile.w_stride, per_stretch = kIsOneUnit ? 1 : tile.units_per_stretch;
  const uint32_t *x = tile.x, *low = tile.w, *high = low + kHalf * stride;
  const float* multipliers = tile.multipliers;
  int64_t stretches_left = tile.stretches_left;
  uintptr_t input = tile.input.next;
  F* const sums = tile.sums;
  const auto each = [](auto body) __attribute__((always_inline)) {
    unrolled<kBlockRows * kVectors>([&](auto i)
                                        __attribute__((always_inline)) { body(i / kVectors, i % kVectors); });
  };
  const auto add_unit = [&](U(&partials)[kBlockRows][kVectors]) __attribute__((always_inline)) {
    unrolled<kWords>([&](auto word) __attribute__((always_inline)) {
      U rows[kVectors];
      QK_UNROLL
      for (int v = 0; v < kVectors; ++v) rows[v] = load<U>(x + (word * kVectors + v) * kLanes);
      QK_UNROLL
      for (int r = 0; r < kBlockRows; ++r) {
        // In one expression with its index, this is miscompiled by GCC 12's UBSan.
        const uint32_t* const half = r < kHalf ? low : high;
        const U weight = splat<U>(half[r % kHalf * stride + word]);
        QK_UNROLL
        for (int v = 0; v < kVectors; ++v) partials[r][v] = Codes::dot(partials[r][v], weight, rows[v]);
      }
    });
    advance(x, kWords * kVectors * kLanes), advance(low, kWords), advance(high, kWords);
  };
  F kept[kBlockRows][kVectors];
  if constexpr (kKeepsTotals) each([&](int r, int v) { kept[r][v] = sums[r * kBlockVectors + v]; });
  for (int64_t left = tile.units; left > 0; left -= per_stretch) {
    const uint32_t* const x_entries = x + per_stretch * kWords * kVectors * kLanes;
    const auto x_sums = [x_entries](int v) { return load<U>(x_entries + (kVectors + v) * kLanes); };
    prefetch(nullptr, input), prefetch(nullptr, input + tile.input.step);
    input += 2 * tile.input.step;
    // A sum that stays in its register starts from what it would otherwise take an addition to get.
    constexpr bool kStartsCompensated = !kZeroPoints && !Codes::kIsNarrow && !Codes::kIsFloat;
    U exact[kBlockRows][kVectors];
    each([&](int r, int v) { exact[r][v] = kStartsCompensated ? x_sums(v) : U{}; });
    for (int64_t units = kIsOneUnit ? 1 : std::min(left, per_stretch); units > 0; --units) {
      if constexpr (Codes::kIsNarrow && !kIsOneUnit) {
        U partials[kBlockRows][kVectors] = {};
        add_unit(partials);
        each([&](int r, int v) { exact[r][v] += Codes::widen(partials[r][v]); });
      } else {
        add_unit(exact);
      }
    }
    const float* entry = multipliers;
    each([&](int r, int v) __attribute__((always_inline)) {
      U sum = kIsOneUnit ? Codes::widen(exact[r][v]) : exact[r][v];
      if constexpr (kZeroPoints) sum += x_sums(v) * load<uint32_t>(entry + tile.zero_points);
      if constexpr (!kZeroPoints && Codes::kIsNarrow) sum += x_sums(v);
      F& total = kKeepsTotals ? kept[r][v] : sums[r * kBlockVectors + v];
      if constexpr (Codes::kIsFloat) {
        total = multiply_add(F(sum), splat<F>(*entry), total);
      } else {
        total = multiply_add(to_float(I(sum)), load<F>(x_entries + v * kLanes) * *entry, total);
      }
      if (v == kVectors - 1) advance(entry, tile.multiplier_stride);
    });
    x = x_entries + 2 * kVectors * kLanes;
    if (--stretches_left == 0) stretches_left = tile.stretches_per_block, ++multipliers;
  }
  if constexpr (kKeepsTotals) each([&](int r, int v) { sums[r * kBlockVectors + v] = kept[r][v]; });
}

struct BlockTileKernel {
  void (*multiply[kBlockVectors])(const BlockTile&);  // For one vector of x rows, two, and so on.
  int64_t unit;
};

template <class Codes, int kUnit, bool kIsOneUnit, bool kZeroPoints>
QK_INLINE BlockTileKernel block_tile_kernel() {
  BlockTileKernel kernel{{}, kUnit};
  unrolled<kBlockVectors>([&](auto v) {
    kernel.multiply[v] = multiply_block_tile<Codes, kUnit, kIsOneUnit, kZeroPoints, v + 1>;
  });
  return kernel;
}

template <class Given, bool kZeroPoints>
QK_INLINE BlockTileKernel block_tile_kernel(int64_t stretch) {
  // Once they are bytes, all codes multiply alike unless their sums are narrow.
  using Codes = std::conditional_t<Given::kIsNarrow, Int4Codes, Int8Codes>;
  const bool holds_32 = !Given::kIsNarrow || Given::kNarrowProducts >= 16;
  // The portable path takes only the general loop: the others take long to compile, and gain it little.
  if constexpr (kIsa != Isa::scalar) {
    if (stretch == 32 && holds_32) return block_tile_kernel<Codes, 32, true, kZeroPoints>();
  }
  if constexpr (kIsa != Isa::scalar && Codes::kIsNarrow) {
    if (stretch % 32 == 0 && holds_32) return block_tile_kernel<Codes, 32, false, kZeroPoints>();
    if (stretch == 16 && !kZeroPoints) return block_tile_kernel<Codes, 16, true, false>();
  }
  return block_tile_kernel<Codes, 16, false, kZeroPoints>();
}

}  // namespace
}  // namespace qk::cpu
