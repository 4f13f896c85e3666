// Copies block scales into the layouts of scale_layouts.h.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/scale_layouts.h"

namespace qk::cuda {
namespace {

constexpr int kThreads = 256;

// A block swizzles one piece, and a thread writes 16 bytes of one of its tiles. A warp then reads and writes
// whole sectors of 32 bytes.
constexpr int kTilesInPiece = SwizzledScales::kTilesInPiece;
static_assert(kThreads == 32 * kTilesInPiece);

__device__ __forceinline__ uint32_t four_scales(const Quantized& q, int64_t row, int64_t block) {
  const int64_t blocks = q.layout.col_blocks;
  if (row >= q.layout.rows) return 0;
  const uint8_t* from = static_cast<const uint8_t*>(q.scale) + row * blocks + block;
  if (block + 4 <= blocks && reinterpret_cast<uintptr_t>(from) % 4 == 0)
    return __ldg(reinterpret_cast<const uint32_t*>(from));
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= block + i < blocks ? uint32_t{from[i]} << 8 * i : 0;
  return word;
}

// blockIdx.y is 0 for x and 1 for w.
__global__ void __launch_bounds__(kThreads) swizzle_scales_kernel(const __grid_constant__ Operands op) {
  const Quantized& q = blockIdx.y == 0 ? op.problem.x : op.problem.w;
  const SwizzledScales to(q.layout);
  if (blockIdx.x >= to.pieces()) return;
  auto* scales = static_cast<uint8_t*>(blockIdx.y == 0 ? op.x.scales : op.w.scales);
  const uint32_t across = to.pieces_across();
  const int64_t col_tile = int64_t{blockIdx.x % across} * kTilesInPiece + threadIdx.x % kTilesInPiece;
  const int64_t row = int64_t{blockIdx.x / across} * 128 + threadIdx.x / kTilesInPiece, block = 4 * col_tile;
  uint32_t words[4] = {};
  if (col_tile < to.col_tiles) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = four_scales(q, row + 32 * i, block);
    *reinterpret_cast<uint4*>(scales + to.offset(row, block)) = {words[0], words[1], words[2], words[3]};
  }
  const bool has_sign = __syncthreads_or(((words[0] | words[1] | words[2] | words[3]) & 0x80808080u) != 0);
  if (threadIdx.x == 0) scales[to.tile_bytes() + blockIdx.x] = has_sign;
}

// A warp writes 32 rows of one block, and its neighbours the next blocks, which they find in L1.
__global__ void __launch_bounds__(kThreads) transpose_scales_kernel(const __grid_constant__ Operands op) {
  const Quantized& x = op.problem.x;
  const TransposedScales to(x.layout);
  const uint32_t across = ceil_div(to.blocks, kThreads / kWarpSize);
  const int64_t row = int64_t{blockIdx.x / across} * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t block = int64_t{blockIdx.x % across} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= to.pitch || block >= to.blocks) return;
  static_cast<float*>(op.x.scales)[to.index(row, block)] =
      row < x.layout.rows ? static_cast<const float*>(x.scale)[row * to.blocks + block] : 0.0f;
}

}  // namespace

void run_arrange_scales(const Operands& op, const Device& device) {
  const Layout &x = op.problem.x.layout, &w = op.problem.w.layout;
  if (op.plan.math == Math::block_scaled) {
    const bool both = !op.problem.is_swizzled;
    const int64_t blocks = std::max(SwizzledScales(x).pieces(), both ? SwizzledScales(w).pieces() : 0);
    launch("swizzling scales", swizzle_scales_kernel, {blocks, kThreads, 0, both ? 2 : 1}, device, op);
  } else {
    const int64_t blocks = ceil_div(x.rows, kWarpSize) * ceil_div(x.col_blocks, kThreads / kWarpSize);
    launch("transposing scales", transpose_scales_kernel, {blocks, kThreads}, device, op);
  }
}

}  // namespace qk::cuda
