// Where CUTLASS's kernels find scales. No checkpoint holds these layouts.
#pragma once

#include "cuda/gemm/kernels.h"

namespace qk::cuda {

// Where the epilogue finds an operand's scales: one for each row, one for all, or none.
struct RowScales {
  const float* data;
  bool each_row;
};

inline RowScales row_scales(const Quantized& q, Math math) {
  if (math == Math::int8 || math == Math::e4m3)
    return {static_cast<const float*>(q.scale), q.layout.row_blocks > 1};
  return {math == Math::block_scaled ? q.global_scale : nullptr, false};
}

// Blackwell's tensor cores take byte scales in tiles of 128 rows by 4 blocks, which follow each other along k
// first. Within a tile, rows r, r + 32, r + 64 and r + 96 share 16 bytes. Padding is zero.
//
// They would drop the sign of an e4m3 scale. So after the tiles comes a byte for each piece, a run of tiles
// that one thread block swizzles, which is not 0 if a scale in it has its top bit set.
struct SwizzledScales {
  static constexpr int kTilesInPiece = 8;

  int64_t row_tiles, col_tiles;

  QK_INLINE explicit SwizzledScales(const Layout& layout)
      : row_tiles(ceil_div(layout.rows, 128)), col_tiles(ceil_div(layout.col_blocks, 4)) {}

  QK_INLINE int64_t tile_bytes() const { return row_tiles * col_tiles * 512; }
  QK_INLINE int64_t pieces_across() const { return ceil_div(col_tiles, kTilesInPiece); }
  QK_INLINE int64_t pieces() const { return row_tiles * pieces_across(); }
  QK_INLINE int64_t bytes() const { return tile_bytes() + pieces(); }

  QK_INLINE int64_t offset(int64_t row, int64_t block) const {
    return (row / 128 * col_tiles + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
  }
};

// Hopper loads x's fp32 scales by TMA, as [blocks, rows], with the rows padded to 16 bytes by zeros.
struct TransposedScales {
  int64_t pitch, blocks;

  QK_INLINE explicit TransposedScales(const Layout& layout)
      : pitch(round_up(layout.rows, 4)), blocks(layout.col_blocks) {}

  QK_INLINE int64_t bytes() const { return pitch * blocks * 4; }
  QK_INLINE int64_t index(int64_t row, int64_t block) const { return block * pitch + row; }
};

}  // namespace qk::cuda
