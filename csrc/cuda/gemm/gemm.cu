// The tiled product of operands that the tensor cores take as they are: int8, FP8, or packed bf16.
//
// A block owns a square tile. cp.async fills a ring of stages, each 64 bytes of the tile's rows of x and then
// of w, and ldmatrix feeds mma from them. A warp owns 32 rows of w and half of the rows of x.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mma.cuh"

namespace qk::cuda {
namespace {

constexpr int kRingBytes = 64 * 1024;
constexpr int kRowVectors = kStageBytes / 16;

// The swizzle spreads the same vector of 8 consecutive rows, which is what ldmatrix reads, over all banks.
__device__ __forceinline__ int vector_index(int row, int vector) {
  return row * kRowVectors + (vector ^ (row / 2 % 4));
}

// Brings fp32 block scales into shared memory a stage at a time: thread i serves row i of the stage.
template <int kRows>
class BlockScales {
 public:
  __device__ __forceinline__ void start(const Operands& op, const TileOrigin& tile) {
    const bool of_x = threadIdx.x < kRows;
    const Quantized& q = of_x ? op.problem.x : op.problem.w;
    const int64_t row = min_of((of_x ? tile.x_row : tile.w_row) + threadIdx.x % kRows, q.layout.rows - 1);
    scales_ = static_cast<const float*>(q.scale) + (of_x ? op.x : op.w).blocks.at(row, 0);
    block_steps_ = ceil_div(q.layout.block_cols, kStageBytes);
    if (op.plan.chunks > 0) fetch(0);
  }

  __device__ __forceinline__ void fetch(uint32_t step) { next_ = __ldg(scales_ + step / block_steps_); }

  // Two buffers take turns, so one barrier a step is enough.
  __device__ __forceinline__ const float* publish(uint32_t step) {
    float* buffer = shared_memory<float>() + kRingBytes / 4 + step % 2 * 2 * kRows;
    buffer[threadIdx.x] = threadIdx.x < kRows ? next_ : next_ * kBlockPrescale;
    return buffer;
  }

 private:
  const float* scales_;
  uint32_t block_steps_;
  float next_;
};

// Two blocks on a multiprocessor hide each other's barriers, but short sums need their registers.
template <Math kMath, int kRows>
__global__ void __launch_bounds__(2 * kRows, Mma<kMath>::kShortSums ? 1 : 2)
    gemm_kernel(const __grid_constant__ Operands op) {
  using Core = Mma<kMath>;
  constexpr bool kBlocks = kMath == Math::e4m3_blocks;
  constexpr int kStageVectors = 2 * kRows * kRowVectors, kStages = kRingBytes / (16 * kStageVectors);
  constexpr int kGroups = kRows / 16;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_x = warp % 2 * (kRows / 2), warp_w = warp / 2 * 32;
  const TileOrigin tile(op, {kRows, kRows});
  const uint32_t chunks = op.plan.chunks, steps = ceil_div(chunks, kRowVectors);
  uint4* ring = shared_memory<uint4>();

  // A thread copies the same vector of two rows of x and two of w. Rows past the edge repeat the last one.
  const int copy_row = threadIdx.x / kRowVectors, copy_vector = threadIdx.x % kRowVectors;
  const uint4* sources[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Operand& from = i < 2 ? op.x : op.w;
    const int64_t row = (i < 2 ? tile.x_row : tile.w_row) + i % 2 * (kRows / 2) + copy_row;
    sources[i] = reinterpret_cast<const uint4*>(from.data + min_of(row, from.rows - 1) * from.pitch);
  }
  const auto start_copies = [&](uint32_t step) {
    if (step < steps) {
      const uint32_t chunk = step * kRowVectors + copy_vector;
      uint4* to = ring + step % kStages * kStageVectors + vector_index(copy_row, copy_vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::copy_async(to + i * (kStageVectors / 4), sources[i] + min_of(chunk, chunks - 1), chunk < chunks);
      }
    }
    ptx::commit_copies();  // Empty groups too, so that the count of pending ones means the same to the end.
  };

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) start_copies(step);
  BlockScales<kRows> block_scales;
  if (kBlocks) block_scales.start(op, tile);

  const bool second_half = tile.x_row + warp_x + 32 < op.x.rows;
  typename Core::Accumulator sums[2][kGroups][4] = {};
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    const float* scales = kBlocks ? block_scales.publish(step) : nullptr;
    ptx::wait_copies<kStages - 2>();
    __syncthreads();  // This step has arrived, and the last one's stage is free.
    start_copies(step + kStages - 1);
    if (kBlocks && step + 1 < steps) block_scales.fetch(step + 1);

    const uint4* stage = ring + step % kStages * kStageVectors;
    uint32_t a[2][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = kRows + warp_w + i / 2 * 16 + lane % 16;
      ptx::load_matrices(a[i / 2][i % 2], stage + vector_index(row, i % 2 * 2 + lane / 16));
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Besides saving work at the edge, the branch keeps ptxas from running so far ahead that it spills.
      if (group == 4 && !second_half) break;
      uint32_t b[4];
      ptx::load_matrices(b, stage + vector_index(warp_x + 8 * group + lane % 8, lane / 8));
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if constexpr (kBlocks) {
          float fresh[4] = {};
          Core::run(fresh, a[t][0], {b[0], b[1]});
          Core::run(fresh, a[t][1], {b[2], b[3]});
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float x_scale = scales[warp_x + 8 * group + lane % 4 * 2 + i % 2];
            const float w_scale = scales[kRows + warp_w + 16 * t + lane / 4 + i / 2 * 8];
            sums[t][group][i] = fmaf(fresh[i], x_scale * w_scale, sums[t][group][i]);
          }
        } else {
          Core::add(sums[t][group], a[t], b);
        }
      }
    }
  }

  __syncthreads();  // The ring is free.
  const TileOrigin again(op, {kRows, kRows});
  store_warp_tile(op, sums, again.x_row + warp_x, again.w_row + warp_w);
}

template <Math kMath, bool kLarge>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kGemmTiles[kLarge];
  static_assert(kTile.x_rows == kTile.w_rows);
  constexpr int kThreads = 2 * kTile.x_rows;
  constexpr size_t kShared = kRingBytes + (kMath == Math::e4m3_blocks ? 2 * kThreads * sizeof(float) : 0);
  launch("gemm", gemm_kernel<kMath, kTile.x_rows>, {tile_count(op, kTile), kThreads, kShared}, device, op);
}

template <Math kMath>
void launch_gemm(const Operands& op, const Device& device) {
  op.plan.large ? launch_tile<kMath, true>(op, device) : launch_tile<kMath, false>(op, device);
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
