#include "cuda/cast/cast_plan.h"

#include <algorithm>
#include <initializer_list>

namespace qk::cuda {
namespace {

constexpr int kLanes = 32;
constexpr int64_t kTeamChunks = kCastThreads * kHeldChunks;

// The least power of two that is at least `count`, within [low, high].
int power_of_two(int64_t count, int low, int high) {
  while (low < count && low < high) low *= 2;
  return low;
}

bool all_aligned(std::initializer_list<const void*> pointers) {
  return std::all_of(pointers.begin(), pointers.end(), [](const void* p) { return is_aligned(p, 16); });
}

int64_t chunk_size(const Cast& cast) { return kChunkBytes / size_of(cast.x.dtype); }

bool is_one_block(const Layout& layout) { return layout.row_blocks == 1 && layout.col_blocks == 1; }

// The lanes that hold a block between them, or 0 if no power of two of them does.
int lanes_of_block(const Cast& cast) {
  const int lanes = power_of_two(cast.layout.block_cols / chunk_size(cast), 1, kLanes);
  return cast.layout.block_rows == 1 && lanes * chunk_size(cast) == cast.layout.block_cols ? lanes : 0;
}

}  // namespace

CastPlan plan_cast(const Cast& cast, const DeviceInfo& gpu) {
  const Layout& layout = cast.layout;
  const int64_t size = chunk_size(cast), chunks = layout.rows * layout.cols / size;
  const int64_t scales = layout.row_blocks * layout.col_blocks;
  const int64_t block_chunks = layout.block_rows * layout.block_cols / size;
  const bool given = cast.given.data != nullptr, two_level = layout.scale.is_two_level();
  const int ends = layout.has_zero_point ? 2 : 1;  // Of a range.

  CastPlan general;
  general.scratch_bytes = 4 * (ends * scales + 1);
  if (cast.rotate > 1 && layout.rows * layout.cols != 0) {
    general.kernel = CastPlan::Kernel::staged;
    general.scratch_bytes = round_up(4 * layout.rows * layout.cols, 64);
  }
  if (chunks == 0 || layout.cols % size != 0 || layout.block_cols % size != 0 ||
      !all_aligned({cast.x.data, cast.smooth, cast.out.data, cast.values})) {
    return general;
  }

  CastPlan plan;
  const int resident = static_cast<int>(
      std::min<int64_t>(ceil_div(chunks, kCastThreads), gpu.multiprocessors * kFlatBlocksPerSm));
  if (two_level && !given) plan.maxima_before = resident;
  if (const int lanes = lanes_of_block(cast); lanes != 0 && layout.cols % layout.block_cols == 0) {
    plan.kernel = CastPlan::Kernel::flat;
    plan.scope = Scope::lanes;
    plan.team = lanes;
    plan.blocks = resident;
  } else if (is_one_block(layout) && chunks > kTeamChunks && !(two_level && given)) {
    plan.kernel = CastPlan::Kernel::flat;
    plan.scope = Scope::tensor;
    plan.blocks = resident;
    plan.maxima_before = given ? 0 : resident;
    plan.check_after = given && nan_spoils_block(cast);
  } else {
    // A few huge blocks would leave most of the GPU idle, and the tiled kernel counts chunks in 32 bits.
    if (block_chunks > (scales < gpu.multiprocessors ? 16 * kTeamChunks : 1 << 30)) return general;
    // A rotated run must lie in one block, and in neighbouring lanes of its team.
    if (layout.block_cols % cast.rotate != 0) return general;
    const int run_lanes = static_cast<int>(ceil_div(cast.rotate, size));
    // A thread takes as many chunks as it can hold, unless the GPU has threads to spare.
    const int64_t spare = gpu.multiprocessors * int64_t{kCastThreads} / scales;
    const int64_t wanted = std::max(ceil_div(block_chunks, kHeldChunks), std::min(block_chunks, spare));
    plan.kernel = CastPlan::Kernel::tiled;
    plan.team = power_of_two(wanted, run_lanes, kCastThreads);
    plan.threads = std::max(plan.team, kCastThreads / 2);  // Teams in one thread block wait for each other.
    plan.blocks = ceil_div(scales, plan.threads / plan.team);
  }
  plan.scratch_bytes = plan.maxima_before != 0 || plan.check_after ? 4 * ends * resident : 0;
  return plan;
}

Cast cast_of_rows(Cast cast, const void* rows) {
  cast.x = {rows, DType::float32};
  cast.smooth = nullptr;
  cast.rotate = 1;
  return cast;
}

FusedPlan plan_fused(const FusedCast& fused, const DeviceInfo& gpu) {
  const Cast& cast = fused.cast;
  const Layout& layout = cast.layout;
  const RowFunction& f = fused.function;
  const int64_t size = chunk_size(cast), row_bytes = 4 * layout.cols;
  const bool given = cast.given.data != nullptr, two_level = layout.scale.is_two_level();

  FusedPlan plan;
  // Four chunks a thread spread the cost of a row's sums and scale, but a few rows are done sooner with one.
  const int64_t each = layout.rows < gpu.multiprocessors ? size : 4 * size;
  plan.threads = power_of_two(ceil_div(layout.cols, each), kLanes, kMaxFusedThreads);
  plan.blocks = std::min<int64_t>(layout.rows, 1 << 30);
  plan.scratch_bytes = round_up(layout.rows * row_bytes, 64);
  if (layout.cols % size != 0 || layout.cols > INT32_MAX ||
      !all_aligned({cast.x.data, cast.out.data, f.weight.data, f.bias.data, f.residual, f.up})) {
    return plan;
  }

  plan.kernel = FusedPlan::Kernel::staged;
  if (kCastSharedBytes + row_bytes > gpu.max_shared_bytes || (two_level && !given)) return plan;
  if (layout.block_rows == 1 && layout.col_blocks == 1) {
    plan.scope = Scope::team;
  } else if (lanes_of_block(cast) != 0) {
    plan.scope = Scope::lanes;
    plan.lanes = lanes_of_block(cast);
  } else if (is_one_block(layout) && !scales_need_values(cast)) {
    plan.scope = Scope::tensor;
    plan.check_after = nan_spoils_block(cast);
  } else {
    return plan;
  }
  plan.kernel = FusedPlan::Kernel::one_pass;
  plan.shared_bytes += row_bytes;
  // Each thread block reports one maximum, and the check reads them all.
  if (plan.check_after) plan.blocks = std::min<int64_t>(plan.blocks, 32 * gpu.multiprocessors);
  plan.scratch_bytes = plan.check_after ? round_up(4 * plan.blocks, 64) : 0;
  return plan;
}

bool dequantizes_by_vectors(const Quantized& q, const void* out, DType out_dtype) {
  const Layout& layout = q.layout;
  const int64_t size = 16 / size_of(out_dtype);
  return layout.rows > 0 && layout.cols % size == 0 && layout.block_cols % size == 0 &&
         layout.cols % codes_per_group(layout.element.bits) == 0 && is_aligned(q.data, 8) &&
         is_aligned(out, 16);
}

bool rotates_by_chunks(const Hadamard& problem) {
  return problem.count * size_of(problem.x.dtype) % kChunkBytes == 0 &&
         all_aligned({problem.x.data, problem.out});
}

}  // namespace qk::cuda
