// A norm or a gated unit, and the quantization of its result. A thread block takes a row at a time.
//
// Where no scale depends on another row, the result goes from shared memory straight to codes. Otherwise it
// is left in scratch, in fp32, for a plain cast.
#include "cuda/cast/fixed_format.cuh"
#include "cuda/cast/kernels.h"
#include "cuda/cast/row_function.cuh"

namespace qk::cuda {
namespace {

// The most with which 768 threads are resident, which is as many as shared memory has rows for. The
// kernel for any format needs a few more.
constexpr int kRegisters = 80;

using Formats = FormatList<FixedFormat<element_row("int8"), scale_row("fp32")>,
                           FixedFormat<element_row("e4m3"), scale_row("fp32")>>;

template <class T, class Format>
__global__ void __maxnreg__((kRegisters + 16 * std::is_same_v<Format, AnyFormat>))
    fused_one_pass(const __grid_constant__ FusedCast fused, Scope scope, int lanes, int32_t* maxima) {
  const Cast& cast = Format::fix(fused.cast);
  const int chunks = static_cast<int>(cast.layout.cols / kChunkSize<T>), lane = threadIdx.x % kWarpSize;
  const ChunkPieces<T> pieces{chunks, reinterpret_cast<uint4*>(shared_memory<CastShared>() + 1), 1, chunks};
  load_codebook(cast.layout.element);
  const float global = make_global_scale(cast, 0);

  int32_t seen = 0;
  for (int64_t row = blockIdx.x; row < cast.layout.rows; row += gridDim.x) {
    Magnitude own{};
    compute_row(fused, row, pieces, [&](const ChunkFloats<T>& values) {
      if (scope != Scope::lanes) own = larger(own, magnitude_of(values, cast));
    });
    seen = max_of(seen, own.peak);
    Scale scale(1.0f);
    if (scope == Scope::team) {
      scale = make_scale(cast, row, team_range(own.range, blockDim.x, cast), global, threadIdx.x == 0);
    } else if (scope == Scope::tensor) {
      scale = make_scale(cast, 0, {}, global, is_first_thread());
    }
    // A warp leaves together, for the shuffles' sake. Lanes past the end hold zeros.
    for (int chunk = threadIdx.x; chunk - lane < chunks; chunk += blockDim.x) {
      ChunkFloats<T> values = chunk < chunks ? pieces.recall(chunk) : ChunkFloats<T>{};
      if (scope == Scope::lanes) own = magnitude_of(values, cast);
      const Range range = lanes_range(own.range, lanes, cast);
      if (chunk >= chunks) continue;
      if (scope == Scope::lanes) {
        const int64_t block = row * cast.layout.col_blocks + (chunk >> (__ffs(lanes) - 1));
        scale = make_scale(cast, block, range, global, (lane & (lanes - 1)) == 0);
      }
      divide(values, scale, own.peak, cast.layout.scale);
      emit_codes(values, scale, row * chunks + chunk, cast);
    }
  }
  if (maxima != nullptr) {
    seen = team_max(seen, blockDim.x);
    if (threadIdx.x == 0) maxima[blockIdx.x] = seen;
  }
}

template <class T>
__global__ void __maxnreg__(kRegisters) fused_staged(const __grid_constant__ FusedCast fused, float* rows) {
  const int64_t cols = fused.cast.layout.cols;
  for (int64_t row = blockIdx.x; row < fused.cast.layout.rows; row += gridDim.x) {
    auto* kept = reinterpret_cast<uint4*>(rows + row * cols);
    compute_row(fused, row,
                ChunkPieces<T>{static_cast<int>(cols / kChunkSize<T>), kept, kChunkSize<T> / 4, 1},
                [](const auto&) {});
  }
}

__global__ void __launch_bounds__(kMaxFusedThreads)
    fused_general(const __grid_constant__ FusedCast fused, float* rows) {
  const int64_t cols = fused.cast.layout.cols;
  for (int64_t row = blockIdx.x; row < fused.cast.layout.rows; row += gridDim.x) {
    compute_row(fused, row, ElementPieces{cols, rows + row * cols, fused.cast.x.dtype}, [](const auto&) {});
  }
}

}  // namespace

int64_t scratch_bytes(const FusedCast& problem, const Device& device) {
  const FusedPlan plan = plan_fused(problem, info_of(device));
  if (plan.kernel == FusedPlan::Kernel::one_pass) return plan.scratch_bytes;
  return plan.scratch_bytes + scratch_bytes(cast_of_rows(problem.cast, nullptr), device);
}

void run(const FusedCast& problem, const Device& device, void* scratch) {
  const FusedPlan plan = plan_fused(problem, info_of(device));
  const LaunchShape shape{plan.blocks, plan.threads, plan.shared_bytes};
  const DType dtype = problem.cast.x.dtype;
  if (plan.kernel == FusedPlan::Kernel::one_pass) {
    auto* maxima = plan.check_after ? static_cast<int32_t*>(scratch) : nullptr;
    Formats::dispatch(problem.cast, [&](auto type, auto format) {
      const auto kernel = fused_one_pass<decltype(type), decltype(format)>;
      launch("fused_one_pass", kernel, shape, device, problem, plan.scope, plan.lanes, maxima);
    });
    if (plan.check_after) launch_nan_check(problem.cast, maxima, static_cast<int>(plan.blocks), device);
    return;
  }
  auto* rows = static_cast<float*>(scratch);
  if (plan.kernel == FusedPlan::Kernel::staged) {
    const auto kernel = with_float_type(dtype, [](auto type) { return &fused_staged<decltype(type)>; });
    launch("fused_staged", kernel, shape, device, problem, rows);
  } else {
    launch("fused_general", fused_general, shape, device, problem, rows);
  }
  run(cast_of_rows(problem.cast, rows), device, static_cast<char*>(scratch) + plan.scratch_bytes);
}

}  // namespace qk::cuda
