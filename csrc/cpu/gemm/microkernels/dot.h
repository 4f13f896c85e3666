// The innermost loop of the float gemv: a few weight rows, a chunk at a time.
#pragma once

#include "cpu/gemm/microkernels/chunks.h"

namespace qk::cpu {
namespace {

struct ChunkRows {
  static constexpr int64_t kAhead = kLanes == 8 ? 256 : 512;  // Bytes to prefetch, in each row.

  int64_t k;
  const float* x;  // In the chunks' order.
  int64_t x_stride;
  const uint8_t* codes;
  int64_t step, count;       // The bytes from one weight row to the next, and how many may be read.
  const float* multipliers;  // Column c's is entry c >> shift.
  int64_t stride;
  int64_t zero_points;  // How far past its multiplier a zero point is.
  int shift;
  const int8_t* stored_zero_points;  // The first row's, if each row has its own.
  int64_t zero_point_step;
};

// Weight rows to take with kM rows of x.
template <class Chunk, int kM>
constexpr int kRowsAtOnce = std::min(kLanes, kRegisters / (kM == 1 ? 4 : 8));

// Adds to sums[i][r] the lane sums of row i of x times weight row r.
template <class Chunk, int kM, int kR>
QK_INLINE void add_products(const Chunk chunk, const ChunkRows rows, F (&sums)[kM][kR]) {
  constexpr int kCols = Chunk::kParts * kLanes;
  // With few registers, a long chunk reads x again for each row. It also sums in two chains: a Zen 3's
  // scheduler cannot see past one of eight multiply-adds.
  constexpr bool kKeepsX = Chunk::kParts <= kRegisters / 4;
  constexpr int kChains = kKeepsX ? 1 : 2;
  const int shift = rows.shift;
  const I lane_blocks = lane_numbers() * Chunk::column(0, 1) >> std::min(shift, 31);
  const uint8_t* codes = rows.codes;
  for (int64_t col = 0; col < rows.k; col += kCols, codes += kCols * chunk.bits / 8) {
    const float* entry = rows.multipliers + (col >> shift);
    const auto scales = [&](const float* entry, int part) {
      if constexpr (Chunk::kLeastBlock < Chunk::kPartsPerScale * kLanes)
        return permute(load<F>(entry), lane_blocks);
      const int64_t ahead = part / Chunk::kPartsPerScale * Chunk::kPartsPerScale * kLanes;
      return splat<F>(entry[((col + ahead) >> shift) - (col >> shift)]);
    };
    const auto decode = [&](const uint8_t* w, const float* entry, int part) __attribute__((always_inline)) {
      if constexpr (Chunk::kTakesZeroPoints) {
        return chunk(w, part, scales(entry + rows.zero_points, part));
      } else {
        return chunk(w, part);
      }
    };
    if constexpr (kM == 1) {
      F xs[Chunk::kParts];
      QK_UNROLL
      for (int part = 0; part < Chunk::kParts; ++part) xs[part] = load<F>(rows.x + col + part * kLanes);
      const uint8_t* w = codes;
      QK_UNROLL
      for (int r = 0; r < kR; ++r, advance(w, rows.step), advance(entry, rows.stride)) {
        if (r == rows.count) break;
        prefetch_near(w, rows.kAhead);
        const float* x_again = kKeepsX ? nullptr : opaque(rows.x + col);
        QK_UNROLL
        for (int first = 0; first < Chunk::kParts; first += Chunk::kPartsPerScale) {
          F chains[kChains];
          QK_UNROLL
          for (int j = 0; j < Chunk::kPartsPerScale; ++j) {
            const F values = decode(w, entry, first + j);
            const F x = kKeepsX ? xs[first + j] : load<F>(x_again + (first + j) * kLanes);
            chains[j % kChains] = j < kChains ? values * x : multiply_add(values, x, chains[j % kChains]);
          }
          const F sum = kChains == 1 ? chains[0] : chains[0] + chains[kChains - 1];
          sums[0][r] = multiply_add(sum, scales(entry, first), sums[0][r]);
        }
      }
    } else {
      // Scaling a weight once is less work than scaling its sums with every row of x.
      QK_UNROLL
      for (int part = 0; part < Chunk::kParts; ++part) {
        QK_UNROLL
        for (int r = 0; r < kR; ++r) {
          const uint8_t* w = codes + std::min<int64_t>(r, rows.count - 1) * rows.step;
          if (part == 0) prefetch_near(w, rows.kAhead);
          const F values = decode(w, entry + r * rows.stride, part) * scales(entry + r * rows.stride, part);
          QK_UNROLL
          for (int i = 0; i < kM; ++i) {
            const F x = load<F>(rows.x + i * rows.x_stride + col + part * kLanes);
            sums[i][r] = multiply_add(values, x, sums[i][r]);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace qk::cpu
