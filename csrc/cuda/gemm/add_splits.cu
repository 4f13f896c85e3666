// Ends a product that left sums in scratch: cuBLAS's, or one whose k was split among thread blocks. It adds
// their sums in the order of k, so the result does not depend on which block ran first. A block has 32
// columns of one tile of x.
#include <algorithm>

#include "cuda/gemm/epilogue.cuh"

namespace qk::cuda {
namespace {

constexpr int kMostThreads = 256;

template <class Accumulator>
__global__ void __launch_bounds__(kMostThreads, 2) add_splits_kernel(const __grid_constant__ Operands op) {
  const TileOrigin tile(op, {op.plan.tile.x_rows, kWarpSize});
  if (tile.x_rows == 0) return;
  const ColumnTerms terms(op, tile.matrix, tile.w_row + threadIdx.x % kWarpSize);
  Stripe<Accumulator> stripe(op, tile, tile.w_row, terms, true);
  const int64_t col = tile.w_row + stripe.own_col();
  if (col >= op.problem.n) return;
#pragma unroll 1
  for (int row = threadIdx.x / kStripeLanes; row < tile.x_rows >> pair_shift(op);
       row += blockDim.x / kStripeLanes) {
    const float factor = x_factor(op, stripe.first_row() + row);
    Sums<Accumulator> sums{};
#pragma unroll 4
    for (int split = 0; split < op.plan.splits; ++split)
      sums.add(partial_sums<Accumulator>(op, split, stripe.first_row() + row, col));
    stripe.store(row, sums, factor);
  }
  stripe.repair();
}

}  // namespace

void run_add_splits(const Operands& op, const Device& device) {
  const int threads = std::min(op.plan.tile.x_rows * kStripeLanes, kMostThreads);
  launch("add_splits", op.plan.math == Math::int8 ? add_splits_kernel<int32_t> : add_splits_kernel<float>,
         {op.plan.x_tiles * ceil_div(op.w.rows, kWarpSize), threads}, device, op);
}

}  // namespace qk::cuda
