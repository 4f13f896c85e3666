// The tiled product of bf16 x and weights that are decoded in registers.
//
// A warp owns 32 rows of w and all of the tile's rows of x, so each weight is read and decoded once a block,
// and only x goes through shared memory. A step is four chunks of each row, and w is fetched one step ahead.
// A stage holds two vectors of each chunk of x, which is half a step unless codes have 8 bits.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"

namespace qk::cuda {
namespace {

constexpr int kRowVectors = 2 * kQuad;  // In a stage.

template <class Weights, int kXRows, int kWRows>
__global__ void __launch_bounds__(kWRows, 256 / kWRows)
    gemm_decode_kernel(const __grid_constant__ Operands op) {
  constexpr int kXVectors = Weights::kXVectors, kStepStages = kXVectors / 2;
  constexpr int kStageVectors = kXRows * kRowVectors, kGroups = kXRows / 8;
  const int warp_w = threadIdx.x / kWarpSize * 32, lane = threadIdx.x % kWarpSize;
  const TileOrigin tile(op, {kXRows, kWRows});
  if (tile.x_rows == 0) return;
  const uint32_t chunks = end_chunk(op), first_step = first_chunk(op) / kQuad,
                 steps = ceil_div(chunks, kQuad);
  uint4* stages = shared_memory<uint4>() + Weights::kSharedBytes / 16;

  // Vector j of the four chunks lies side by side. Odd rows swap their 64-byte halves, so the 8 lanes that
  // read together cover all banks.
  const auto vector_index = [](int row, int j, int chunk) {
    return row * kRowVectors + (j ^ row) % 2 * kQuad + chunk;
  };

  using Reader = typename Weights::template Reader<4>;
  Reader reader(op, tile, warp_w);
  typename Reader::Chunks next;
  const auto fetch_w = [&](uint32_t step) {
    reader.fetch(min_of(step * kQuad + lane % kQuad, chunks - 1), next);
  };

  const uint8_t* x_tile = tile.x_data(op, 0);
  const uint32_t x_pitch = op.x.pitch, x_end = tile.x_rows * x_pitch - 16;
  const auto fetch_x = [&](uint32_t stage) {
    const uint32_t chunk = stage / kStepStages * kQuad + lane % kQuad;
    const uint32_t j = stage % kStepStages * 2 + threadIdx.x / kQuad % 2, first = threadIdx.x / kRowVectors;
    const uint32_t from = first * x_pitch + (chunk * kXVectors + j) * 16;
    uint4* to = stages + stage % 2 * kStageVectors + vector_index(first, j, lane % kQuad);
#pragma unroll
    for (int row = 0; row < kXRows; row += kWRows / kRowVectors) {
      // Rows past the edge get the last vector of the tile, and their sums are never stored.
      ptx::copy_async(to + row * kRowVectors, x_tile + min_of(from + row * x_pitch, x_end), chunk < chunks);
    }
    ptx::commit_copies();
  };

  if (first_step < steps) {
    fetch_w(first_step);
    fetch_x(first_step * kStepStages);
  }
  Weights::build_tables(op, tile, kWRows);
  __syncthreads();

  float sums[2][kGroups][4] = {};
#pragma unroll 1
  for (uint32_t step = first_step; step < steps; ++step) {
    typename Reader::Chunks current = masked(next, step * kQuad + lane % kQuad < chunks);
    if (step + 1 < steps) fetch_w(step + 1);
    reader.prepare(current);

    // Unrolled, this loop has ptxas start so many reads of shared memory that it spills.
#pragma unroll 1
    for (int j = 0; j < kXVectors; ++j) {
      const uint32_t stage = step * kStepStages + j / 2;
      if (j % 2 == 0) {
        ptx::wait_copies<0>();
        __syncthreads();  // This stage has arrived, and the other is free.
        if (stage + 1 < steps * kStepStages) fetch_x(stage + 1);
      }
      uint32_t a[2][2][4];
      fragments(reader, current, 0, 0, a[0]);
      fragments(reader, current, 1, 0, a[1]);
      const uint4* from = stages + stage % 2 * kStageVectors + vector_index(lane / kQuad, j, lane % kQuad);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Besides saving work, the branch keeps ptxas from running so far ahead that it spills.
        if (group > 0 && group % 4 == 0 && 8 * group >= tile.x_rows) break;
        const uint4 v = from[8 * group * kRowVectors];
        const uint32_t b[4] = {v.x, v.y, v.z, v.w};
        Weights::Core::add(sums[0][group], a[0], b);
        Weights::Core::add(sums[1][group], a[1], b);
      }
      reader.shift(current, j);
    }
  }

  __syncthreads();  // The tables and stages are free.
  store_warp_tile(op, sums, TileOrigin(op, {kXRows, kWRows}), 0, warp_w);
}

template <class Weights, bool kLarge>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kDecodeTiles[kLarge];
  constexpr size_t kShared = Weights::kSharedBytes + 2 * kTile.x_rows * kRowVectors * 16;
  static_assert(kShared <= (kLarge ? kSharedForOne : kSharedForTwo));
  launch("gemm_decode", gemm_decode_kernel<Weights, kTile.x_rows, kTile.w_rows>,
         block_for_each_tile(op, kTile.w_rows, kShared), device, op);
}

}  // namespace

void run_gemm_decode(const Operands& op, const Device& device) {
  with_decoder(op.problem.w.layout, [&](auto decoder) {
    using Weights = decltype(decoder);
    if constexpr (Weights::kLight) {
      if (op.plan.tile.x_rows == kDecodeTiles[1].x_rows) return launch_tile<Weights, true>(op, device);
    }
    launch_tile<Weights, false>(op, device);
  });
}

}  // namespace qk::cuda
