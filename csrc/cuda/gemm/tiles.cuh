// Which part of a product a thread block computes. blockIdx.x is its tile, and blockIdx.y its stretch of k.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/gemm/kernels.h"

namespace qk::cuda {

// The most shared memory that lets two blocks onto a multiprocessor with 100 KB (sm_86, sm_89 and sm_120).
// The driver keeps 1 KB for each.
constexpr size_t kSharedForTwo = 49 * 1024;

// The value, out of ptxas's sight. It would compute a cheap one again in every turn of a loop, to save a
// register. The whole warp must call it.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  return __shfl_sync(kFullWarp, value, threadIdx.x % kWarpSize);
}

__device__ __forceinline__ const uint8_t* pinned(const uint8_t* pointer) {
  return reinterpret_cast<const uint8_t*>(
      __shfl_sync(kFullWarp, reinterpret_cast<uintptr_t>(pointer), threadIdx.x % kWarpSize));
}

// Blocks that run together cover a band of 8 tiles of x, so they share rows in L2.
struct TileOrigin {
  int64_t x_row, w_row;
  int x_rows;  // Packed rows that the tile really has. It is 0 in a tile that no group needed.
  uint32_t matrix;

  __device__ __forceinline__ TileOrigin(const Operands& op, Tile tile) {
    constexpr uint32_t kBand = 8;
    const uint32_t x_tiles = op.plan.x_tiles, w_tiles = ceil_div(op.w.rows, tile.w_rows);
    const uint32_t block = ptx::block_index(), first = block / w_tiles / kBand * kBand,
                   index = block - first * w_tiles;
    const uint32_t height = min_of(kBand, x_tiles - first), x_tile = first + index % height;
    w_row = int64_t{index / height} * tile.w_rows;
    if (op.group_tiles != nullptr) {
      const GroupTile own = op.group_tiles[x_tile];
      x_row = own.first, x_rows = own.end - own.first, matrix = own.matrix;
    } else {
      x_row = int64_t{x_tile} * tile.x_rows, x_rows = min_of<int64_t>(tile.x_rows, op.x.rows - x_row),
      matrix = 0;
    }
  }

  // Rows past the edge repeat the last one, and their sums are never stored.
  __device__ __forceinline__ const uint8_t* x_data(const Operands& op, int row) const {
    return op.x.data + (x_row + min_of(row, x_rows - 1)) * op.x.pitch;
  }

  __device__ __forceinline__ const uint8_t* w_data(const Operands& op, int row) const {
    return op.w.data + (matrix * op.w.rows + min_of(w_row + row, op.w.rows - 1)) * op.w.pitch;
  }
};

// The block's chunks of each row are [first_chunk, end_chunk).
__device__ __forceinline__ uint32_t first_chunk(const Operands& op) {
  return blockIdx.y * op.plan.split_chunks;
}

__device__ __forceinline__ uint32_t end_chunk(const Operands& op) {
  return min_of<uint32_t>(first_chunk(op) + op.plan.split_chunks, op.plan.chunks);
}

inline LaunchShape block_for_each_tile(const Operands& op, int threads, size_t shared_bytes) {
  return {op.plan.x_tiles * ceil_div(op.w.rows, op.plan.tile.w_rows), threads, shared_bytes, op.plan.splits};
}

// Where vector `vector` of a row of 64 bytes lies in shared memory. The swizzle spreads the same vector of 8
// consecutive rows, which is what ldmatrix reads, over all banks.
__device__ __forceinline__ int swizzled(int row, int vector) { return row * 4 + (vector ^ (row / 2 % 4)); }

}  // namespace qk::cuda
