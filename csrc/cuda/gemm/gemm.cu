// The tiled product of operands that the tensor cores take as they are: int8, FP8, or packed bf16.
//
// A block owns a square tile. cp.async fills a ring of stages, and ldmatrix feeds mma from them. A stage is
// one slab, or two in the small FP8 tile: 64 bytes of the tile's rows of x and then of w. A warp owns 32 rows
// of w and half of the rows of x.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mma.cuh"

namespace qk::cuda {
namespace {

constexpr int kRowVectors = 4;  // In a slab.

// There ptxas turns FP8 into fp16 for the tensor cores, and the large tile takes all the registers.
constexpr bool kConvertsFp8 = kCompiledArch >= 90 && kCompiledArch < 120;

template <Math kMath, int kRows>
struct Ring {
  // An FP8 step is one short sum. The large tile has room only for steps of half the most terms.
  static constexpr int kSlabs =
      Mma<kMath>::kShortSums && kRows == 64 ? kShortSumTerms / (16 * kRowVectors) : 1;
  static constexpr int kSlabVectors = 2 * kRows * kRowVectors, kStageVectors = kSlabs * kSlabVectors;
  static constexpr int kBytes = 48 * 1024, kStages = kBytes / (16 * kStageVectors);
  // Two blocks on a multiprocessor hide each other's barriers.
  static constexpr int kResident = Mma<kMath>::kShortSums && kRows > 64 && kConvertsFp8 ? 1 : 2;
};

// The fp32 block scales of one row, one after another, for steps of kTerms columns.
template <int kTerms>
class ScaleWalk {
 public:
  __device__ __forceinline__ void start(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                        uint32_t step) {
    block_steps_ = ceil_div(q.layout.block_cols, kTerms);
    const uint32_t block = step / block_steps_;
    at_ = static_cast<const float*>(q.scale) + blocks.at(min_of(row, q.layout.rows - 1), 0) + block;
    next_block_ = (block + 1) * block_steps_;
    scale = __ldg(at_);
  }

  // To the step after the last one.
  __device__ __forceinline__ void advance(uint32_t step) {
    if (step == next_block_) scale = __ldg(++at_), next_block_ += block_steps_;
  }

  float scale;

 private:
  const float* at_;
  uint32_t block_steps_, next_block_;
};

// Brings in block scales a step ahead. Those of x go through shared memory, where thread i serves row i of
// the tile. Of w, a lane serves its own row of the warp's.
template <int kRows>
class BlockScales {
  using Shape = Ring<Math::e4m3_blocks, kRows>;

 public:
  static constexpr int kSharedBytes = 2 * kRows * sizeof(float);

  __device__ __forceinline__ void start(const Operands& op, const TileOrigin& tile, int w_row,
                                        uint32_t step) {
    x_.start(op.problem.x, op.x.blocks, tile.x_row + threadIdx.x % kRows, step);
    w_.start(op.problem.w.matrix(tile.matrix), op.w.blocks, tile.w_row + w_row, step);
  }

  __device__ __forceinline__ void advance(uint32_t step) { x_.advance(step), w_.advance(step); }

  // Returns the scales of x, which a barrier must follow. Two buffers take turns, so one a step is enough.
  __device__ __forceinline__ const float* publish(uint32_t step, float (&of_w)[4]) const {
    float* buffer = shared_memory<float>() + Shape::kBytes / 4 + step % 2 * kRows;
    if (threadIdx.x < kRows) buffer[threadIdx.x] = x_.scale;
#pragma unroll
    for (int r = 0; r < 4; ++r)
      of_w[r] = __shfl_sync(kFullWarp, w_.scale * kBlockPrescale, threadIdx.x % kWarpSize / 4 + 8 * r);
    return buffer;
  }

 private:
  ScaleWalk<16 * kRowVectors * Shape::kSlabs> x_, w_;
};

template <Math kMath, int kRows>
__global__ void __launch_bounds__(2 * kRows, Ring<kMath, kRows>::kResident)
    gemm_kernel(const __grid_constant__ Operands op) {
  using Core = Mma<kMath>;
  using Shape = Ring<kMath, kRows>;
  constexpr bool kBlocks = kMath == Math::e4m3_blocks;
  constexpr int kSlabs = Shape::kSlabs, kSlabVectors = Shape::kSlabVectors, kStages = Shape::kStages;
  constexpr int kGroups = kRows / 16, kStepChunks = kSlabs * kRowVectors;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_x = warp % 2 * (kRows / 2), warp_w = warp / 2 * 32;
  const TileOrigin tile(op, {kRows, kRows});
  if (tile.x_rows == 0) return;
  const uint32_t chunks = end_chunk(op), first_step = first_chunk(op) / kStepChunks,
                 steps = ceil_div(chunks, kStepChunks);
  const auto stage_of = [](uint32_t step) {
    return shared_memory<uint4>() + step % kStages * Shape::kStageVectors;
  };

  // A thread copies the same vector of two rows of x and two of w.
  const int copy_row = threadIdx.x / kRowVectors, copy_vector = threadIdx.x % kRowVectors;
  const uint4* sources[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = i % 2 * (kRows / 2) + copy_row;
    sources[i] = reinterpret_cast<const uint4*>(i < 2 ? tile.x_data(op, row) : tile.w_data(op, row));
  }
  const auto start_copies = [&](uint32_t step) {
    if (step < steps) {
      uint4* to = stage_of(step) + swizzled(copy_row, copy_vector);
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) {
        const uint32_t chunk = step * kStepChunks + i / 4 * kRowVectors + copy_vector;
        ptx::copy_async(to + i * (kSlabVectors / 4), sources[i % 4] + min_of(chunk, chunks - 1),
                        chunk < chunks);
      }
    }
    ptx::commit_copies();  // Empty groups too, so that the count of pending ones means the same to the end.
  };

#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) start_copies(first_step + i);
  BlockScales<kRows> block_scales;
  if (kBlocks && first_step < steps) block_scales.start(op, tile, warp_w + lane, first_step);

  const int own_rows = tile.x_rows - warp_x;
  typename Core::Accumulator sums[2][kGroups][4] = {};
#pragma unroll 1
  for (uint32_t step = first_step; step < steps; ++step) {
    float w_scales[4];
    const float* x_scales = kBlocks ? block_scales.publish(step, w_scales) : nullptr;
    ptx::wait_copies<kStages - 2>();
    __syncthreads();  // This step has arrived, and the last one's stage is free.
    start_copies(step + kStages - 1);
    if (kBlocks && step + 1 < steps) block_scales.advance(step + 1);

    const uint4* stage = stage_of(step);
    uint32_t a[kSlabs][2][2][4];
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i) {
      const int row = kRows + warp_w + i / 2 % 2 * 16 + lane % 16;
      ptx::load_matrices(a[i / 4][i / 2 % 2][i % 2],
                         stage + i / 4 * kSlabVectors + swizzled(row, i % 2 * 2 + lane / 16));
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Besides saving work at the edge, the branch keeps ptxas from running so far ahead that it spills.
      if (group > 0 && group % (kBlocks ? 2 : 4) == 0 && 8 * group >= own_rows) break;
      uint32_t b[kSlabs][4];
#pragma unroll
      for (int s = 0; s < kSlabs; ++s)
        ptx::load_matrices(b[s],
                           stage + s * kSlabVectors + swizzled(warp_x + 8 * group + lane % 8, lane / 8));
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if constexpr (Core::kShortSums) {
          float fresh[4] = {};
#pragma unroll
          for (int i = 0; i < 2 * kSlabs; ++i)
            Core::run(fresh, a[i / 2][t][i % 2], {b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]});
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& sum = sums[t][group][i];
            if constexpr (kBlocks) {
              const float x_scale = x_scales[warp_x + 8 * group + lane % 4 * 2 + i % 2];
              sum = fmaf(fresh[i], x_scale * w_scales[2 * t + i / 2], sum);
            } else {
              sum += fresh[i];
            }
          }
        } else {
          Core::add(sums[t][group], a[0][t], b[0]);
        }
      }
    }
  }

  __syncthreads();  // The ring is free.
  store_warp_tile(op, sums, TileOrigin(op, {kRows, kRows}), warp_x, warp_w);
}

template <Math kMath, bool kLarge>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kGemmTiles[kLarge];
  static_assert(kTile.x_rows == kTile.w_rows);
  using Shape = Ring<kMath, kTile.x_rows>;
  constexpr int kThreads = 2 * kTile.x_rows;
  constexpr size_t kShared =
      Shape::kBytes + (kMath == Math::e4m3_blocks ? BlockScales<kTile.x_rows>::kSharedBytes : 0);
  static_assert(kShared <= kSharedForTwo);
  launch("gemm", gemm_kernel<kMath, kTile.x_rows>, block_for_each_tile(op, kThreads, kShared), device, op);
}

template <Math kMath>
void launch_gemm(const Operands& op, const Device& device) {
  op.plan.tile.x_rows == kGemmTiles[1].x_rows ? launch_tile<kMath, true>(op, device)
                                              : launch_tile<kMath, false>(op, device);
}

}  // namespace

void run_gemm(const Operands& op, const Device& device) {
  switch (op.plan.math) {
    case Math::int8:
      return launch_gemm<Math::int8>(op, device);
    case Math::e4m3:
      return launch_gemm<Math::e4m3>(op, device);
    case Math::e5m2:
      return launch_gemm<Math::e5m2>(op, device);
    case Math::e4m3_blocks:
      return launch_gemm<Math::e4m3_blocks>(op, device);
    default:
      return launch_gemm<Math::bfloat>(op, device);
  }
}

}  // namespace qk::cuda
