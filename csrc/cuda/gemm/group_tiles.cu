// Turns a grouped product's offsets into a list of tiles, which lets any product kernel serve experts: a
// thread block reads its tile's rows and matrix from the list. Experts without rows cost nothing.
//
// It also writes the rows that no tile has: zeros past the last offset, or NaN everywhere if offsets are bad.
#include <algorithm>

#include "cuda/common/dense.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/offsets.cuh"

namespace qk::cuda {
namespace {

constexpr int kThreads = 256;

// By one warp, 32 groups at a time. Returns how many tiles there are.
__device__ __forceinline__ uint32_t list_tiles(const GroupedProduct& problem, const Plan& plan,
                                               GroupTile* tiles) {
  const int lane = threadIdx.x;
  const uint32_t packing = plan.x == PackAs::bfloat_pair ? 2 : 1, tile_rows = plan.tile.x_rows;
  uint32_t listed = 0;
  for (int64_t base = 0; base < problem.groups; base += kWarpSize) {
    const int64_t group = base + lane;
    const bool exists = group < problem.groups;
    uint32_t row = exists ? packing * group_start(problem, group) : 0;
    const uint32_t end = exists ? packing * group_end(problem, group) : 0;
    const uint32_t own = row == end ? 0 : (end - row - 1) / tile_rows + 1;
    uint32_t so_far = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t earlier = __shfl_sync(kFullWarp, so_far, lane - distance);
      if (lane >= distance) so_far += earlier;
    }
    for (GroupTile* tile = tiles + listed + so_far - own; row < end; row = tile++->end)
      *tile = {row, row + min_of(tile_rows, end - row), static_cast<uint32_t>(group)};
    listed += __shfl_sync(kFullWarp, so_far, kWarpSize - 1);
  }
  return listed;
}

__global__ void __launch_bounds__(kThreads)
    group_tiles_kernel(const __grid_constant__ GroupedProduct problem, const Plan plan, GroupTile* tiles) {
  const Product& p = problem.all;
  const bool valid = offsets_are_valid(problem);
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x < kWarpSize) {
    const uint32_t listed = valid ? list_tiles(problem, plan, tiles) : 0;
    for (int64_t i = listed + threadIdx.x; i < plan.x_tiles; i += kWarpSize) tiles[i] = {};
  }
  const int64_t first = valid ? group_start(problem, problem.groups) * p.n : 0;
  for (int64_t i = first + blockIdx.x * kThreads + threadIdx.x; i < p.m * p.n; i += gridDim.x * kThreads)
    store_float(p.out, p.out_dtype, i, valid ? 0.0f : nan_of<float>());
}

}  // namespace

void run_group_tiles(const GroupedProduct& problem, const Operands& op, const Device& device) {
  const int64_t blocks =
      std::min<int64_t>(ceil_div(op.problem.m * op.problem.n, 16 * kThreads), 4 * op.multiprocessors);
  launch("group_tiles", group_tiles_kernel, {blocks, kThreads}, device, problem, op.plan, op.group_tiles);
}

}  // namespace qk::cuda
