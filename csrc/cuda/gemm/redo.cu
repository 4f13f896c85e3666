// Follows a library's kernel whose operands may not have held every value, and computes again what that would
// have spoiled. Only the device knows whether they did, so these are always launched, and nearly always end
// without writing.
#include "cuda/common/launch.cuh"
#include "cuda/gemm/recompute.cuh"
#include "cuda/gemm/scale_layouts.h"

namespace qk::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;

// Looks at the thread's share of the pieces.
__device__ __forceinline__ bool has_sign(const Operand& operand, const Layout& layout) {
  const SwizzledScales scales(layout);
  const uint8_t* signs = static_cast<const uint8_t*>(operand.scales) + scales.tile_bytes();
  uint32_t any = 0;
  for (int64_t i = threadIdx.x; i < scales.pieces(); i += kThreads) any |= signs[i];
  return any != 0;
}

// Everything, if an NVFP4 scale is negative.
__global__ void __launch_bounds__(kThreads, 1) redo_signed_kernel(const __grid_constant__ Operands op) {
  const Product& p = op.problem;
  if (!__syncthreads_or(has_sign(op.x, p.x.layout) | has_sign(op.w, p.w.layout))) return;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.m * p.n;
       i += int64_t{gridDim.x} * kThreads)
    recompute(op, 0, i / p.n, i % p.n);
}

// A warp has one row of w, and redoes its results if a scale is so large that dequantizing to fp16 may have
// saturated. A code is at most 255 from its zero point.
__global__ void __launch_bounds__(kThreads, 1) redo_saturated_kernel(const __grid_constant__ Operands op) {
  constexpr float kLargestSafeScale = finite_max(DType::float16) / 255;
  const Product& p = op.problem;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t w_row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (w_row >= p.n) return;
  const __half* scales = static_cast<const __half*>(p.w.scale) + op.w.blocks.at(w_row, 0);
  bool large = false;
  for (int64_t i = lane; i < p.w.layout.col_blocks; i += kWarpSize)
    large |= fabsf(__half2float(scales[i])) > kLargestSafeScale;
  if (!__any_sync(kFullWarp, large)) return;
#pragma unroll 1
  for (int64_t row = lane; row < p.m; row += kWarpSize) recompute(op, 0, row, w_row);
}

}  // namespace

void run_redo(const Operands& op, const Device& device) {
  if (op.plan.kernel == Kernel::cutlass && op.plan.library == Library::nvfp4) {
    launch("redo", redo_signed_kernel, {op.multiprocessors, kThreads}, device, op);
  } else if (op.plan.math == Math::half && op.plan.w == PackAs::dequantized) {
    launch("redo", redo_saturated_kernel, {ceil_div(op.problem.n, kWarps), kThreads}, device, op);
  }
}

}  // namespace qk::cuda
