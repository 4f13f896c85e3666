// Follows a CUTLASS kernel whose operands may not have held every value: see Operands::redo. Only the device
// knows whether they did, so this is always launched, and nearly always ends at once.
#include "cuda/common/launch.cuh"
#include "cuda/gemm/recompute.cuh"

namespace qk::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) redo_kernel(const __grid_constant__ Operands op) {
  if (*op.redo == 0) return;
  const Product& p = op.problem;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.m * p.n;
       i += int64_t{gridDim.x} * kThreads)
    recompute(op, 0, i / p.n, i % p.n);
}

}  // namespace

void run_redo(const Operands& op, const Device& device) {
  launch("redo", redo_kernel, {op.multiprocessors, kThreads}, device, op);
}

}  // namespace qk::cuda
