// The innermost loop of the gemm: kTileRows weight rows against up to kTileVectors vectors of x
// rows.
//
// Lanes run along m. x is packed as [word of k][row], and weight words are broadcast from their own rows, so
// the weight needs no packed copy. The sums come out transposed, as [n][m].
#pragma once

#include "cpu/gemm/pack.h"

namespace qk::cpu {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 8 : 4;

// Where `dot` is two instructions, it needs a register between them.
template <bool kExact>
constexpr int kTileVectors = kRegisters == 16 && (kExact || kLanes == 4) ? 2 : 3;

// Cache lines to prefetch, `step` bytes apart.
struct Lines {
  uintptr_t next = 0;
  int64_t step = 0;
};

struct Tile {
  const uint32_t* x;
  const uint8_t* w;
  int64_t w_stride;  // Bytes.
  int64_t words;     // Whole pairs of vectors, if they are paired.
  uint32_t* sums;    // [kTileRows][kTileVectors].
  bool accumulate;
  // Input moves on a step for each word, and output for each turn of the loop until `output_lines` are done.
  // Fetching in a burst outside the loop would stall on the same queue as the misses that it is meant to
  // hide.
  Lines input, output;
  int64_t output_lines;
};

template <bool kExact, int kVectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  using V = std::conditional_t<kExact, U, F>;
  V sums[kTileRows][kVectors] = {};
  const auto place = [sums = tile.sums](int r, int v) {
    return sums + (r * kTileVectors<kExact> + v) * kLanes;
  };
  if (tile.accumulate) {
    QK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      QK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load<V>(place(r, v));
    }
  }
  const uint32_t* x = tile.x;
  // Half the rows from each of two pointers fits x86's addressing modes.
  constexpr int kHalf = kTileRows / 2;
  const int64_t stride = tile.w_stride;
  const uint8_t *low = tile.w, *high = low + kHalf * stride;
  const auto x_at = [&](int word, int v) { return load<V>(x + (word * kVectors + v) * kLanes); };
  const auto w_at = [&](int word, int r) {
    const uint8_t* from = (r < kHalf ? low : high) + r % kHalf * stride + 4 * word;
    return splat<V>(load<std::conditional_t<kExact, uint32_t, float>>(from));
  };
  constexpr bool kPaired = kExact && kDotIsPaired;
  const auto step = [&](int word) __attribute__((always_inline)) {
    V rows[kVectors], partners[kVectors];
    QK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      rows[v] = x_at(word, v);
      if constexpr (kPaired) partners[v] = x_at(word + kLanes, v);
    }
    QK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const V weight = w_at(word, r);
      QK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPaired) {
          sums[r][v] =
              dot(sums[r][v], add_words(rows[v], w_at(word + kLanes, r)), add_words(partners[v], weight));
        } else if constexpr (kExact) {
          sums[r][v] = dot(sums[r][v], rows[v], weight);
        } else {
          sums[r][v] = multiply_add(rows[v], weight, sums[r][v]);
        }
      }
    }
  };
  const auto skip = [&](int words) { low += 4 * words, high += 4 * words, x += words * kVectors * kLanes; };
  uintptr_t input = tile.input.next, output = tile.output.next;
  const int64_t input_step = (kPaired ? kLanes : 2) * tile.input.step, output_step = tile.output.step;
  const uintptr_t last_output = output + std::max<int64_t>(0, tile.output_lines - 1) * tile.output.step;
  constexpr int kWords = kPaired ? 2 * kLanes : 4, kHalfSteps = kPaired ? kLanes / 2 : 2;
  for (const uint8_t* end = low + tile.words / kWords * (4 * kWords); low < end; skip(kWords)) {
    QK_UNROLL
    for (int word = 0; word < 2 * kHalfSteps; ++word) {
      if (word % kHalfSteps == 0) prefetch(nullptr, input + word / kHalfSteps * input_step);
      step(word);
    }
    input += 2 * input_step;
    prefetch(nullptr, output);
    output = std::min<uintptr_t>(output + output_step, last_output);
  }
  for (int64_t left = kPaired ? 0 : tile.words % 4; left > 0; --left, skip(1)) step(0);
  QK_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    QK_UNROLL
    for (int v = 0; v < kVectors; ++v) store(place(r, v), sums[r][v]);
  }
}

template <bool kExact, int kMost = kTileVectors<kExact>>
QK_INLINE void multiply_tile(const Tile& tile, int64_t vectors) {
  if constexpr (kMost > 1) {
    if (vectors < kMost) return multiply_tile<kExact, kMost - 1>(tile, vectors);
  }
  multiply_tile<kExact, kMost>(tile);
}

}  // namespace
}  // namespace qk::cpu
