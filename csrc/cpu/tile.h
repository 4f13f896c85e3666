// The innermost loop of the tiled product: kTileRows weight rows against up to kTileVectors vectors of x
// rows.
//
// Lanes run along m. x is packed as [word of k][row], and weight words are broadcast from their own rows, so
// the weight needs no packed copy. The sums come out transposed, as [n][m].
#pragma once

#include "cpu/vector.h"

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
  int64_t words;
  uint32_t* sums;  // [kTileRows][kTileVectors].
  bool accumulate;
  // Input moves on a step for each word, and output for every fourth until `output_lines` are done. Fetching
  // in a burst outside the loop would stall on the same queue as the misses that it is meant to hide.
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
  const auto step = [&](int word) __attribute__((always_inline)) {
    V rows[kVectors];
    QK_UNROLL
    for (int v = 0; v < kVectors; ++v) rows[v] = load<V>(x + (word * kVectors + v) * kLanes);
    QK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const uint8_t* from = (r < kHalf ? low : high) + r % kHalf * stride + 4 * word;
      const V weight = splat<V>(load<std::conditional_t<kExact, uint32_t, float>>(from));
      QK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kExact) {
          sums[r][v] = dot(sums[r][v], rows[v], weight);
        } else {
          sums[r][v] = multiply_add(rows[v], weight, sums[r][v]);
        }
      }
    }
  };
  uintptr_t input = tile.input.next, output = tile.output.next;
  const int64_t input_step = 2 * tile.input.step, output_step = tile.output.step;
  const uintptr_t last_output = output + std::max<int64_t>(0, tile.output_lines - 1) * tile.output.step;
  for (const uint8_t* end = low + tile.words / 4 * 16; low < end;
       low += 16, high += 16, x += 4 * kVectors * kLanes) {
    prefetch(nullptr, input), step(0), step(1);
    prefetch(nullptr, input + input_step), step(2), step(3);
    input += 2 * input_step;
    prefetch(nullptr, output);
    output = std::min<uintptr_t>(output + output_step, last_output);
  }
  for (int64_t left = tile.words % 4; left > 0; --left, low += 4, high += 4, x += kVectors * kLanes) step(0);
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
