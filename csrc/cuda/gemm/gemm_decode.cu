// The tiled product of bf16 x and weights that are decoded in registers.
//
// A warp owns 32 rows of w and all of the tile's rows of x, so each weight is read and decoded once a block,
// and only x goes through shared memory. Both are fetched one step ahead: four chunks of each row.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"

namespace qk::cuda {
namespace {

template <class Weights, int kXRows, int kWRows>
__global__ void __launch_bounds__(kWRows, 256 / kWRows)
    gemm_decode_kernel(const __grid_constant__ Operands op) {
  constexpr int kXVectors = Weights::kXVectors, kRowVectors = kQuad * kXVectors;
  constexpr int kStageVectors = kXRows * kRowVectors, kGroups = kXRows / 8;
  const int warp_w = threadIdx.x / kWarpSize * 32, lane = threadIdx.x % kWarpSize;
  const TileOrigin tile(op, {kXRows, kWRows});
  const uint32_t chunks = op.plan.chunks, steps = ceil_div(chunks, kQuad);
  uint4* stages = shared_memory<uint4>() + Weights::kSharedBytes / 16;

  // Vector j of the four chunks lies side by side. Odd rows swap their 64-byte halves, so the 8 lanes that
  // read together cover all banks.
  const auto vector_index = [](int row, int j, int chunk) {
    return row * kRowVectors + (j ^ row % 2) * kQuad + chunk;
  };

  using Reader = typename Weights::template Reader<4>;
  Reader reader(op, tile.w_row, warp_w);
  typename Reader::Chunks next;
  const uint8_t* x_tile = op.x.data + tile.x_row * op.x.pitch;
  const uint32_t x_pitch = op.x.pitch, x_end = min_of<int64_t>(kXRows, op.x.rows - tile.x_row) * x_pitch - 16;
  const auto fetch = [&](uint32_t step) {
    const uint32_t wanted = step * kQuad + lane % kQuad, chunk = min_of(wanted, chunks - 1);
    reader.fetch(chunk, next);
    constexpr int kRowStep = kWRows / kRowVectors;
    const int j = threadIdx.x / kQuad % kXVectors, first = threadIdx.x / kRowVectors;
    const uint32_t from = first * x_pitch + (chunk * kXVectors + j) * 16;
    uint4* to = stages + step % 2 * kStageVectors + vector_index(first, j, lane % kQuad);
#pragma unroll
    for (int row = 0; row < kXRows; row += kRowStep) {
      // Rows past the edge get the last vector of the tile, and their sums are never stored.
      ptx::copy_async(to + row * kRowVectors, x_tile + min_of(from + row * x_pitch, x_end), wanted < chunks);
    }
    ptx::commit_copies();
  };

  if (steps > 0) fetch(0);
  Weights::build_tables(op, tile.w_row, kWRows);

  const bool second_half = tile.x_row + 64 < op.x.rows;
  float sums[2][kGroups][4] = {};
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    ptx::wait_copies<0>();
    __syncthreads();  // This step has arrived, and the other stage is free.
    typename Reader::Chunks current = masked(next, step * kQuad + lane % kQuad < chunks);
    if (step + 1 < steps) fetch(step + 1);
    reader.prepare(current);

    const uint4* stage = stages + step % 2 * kStageVectors;
    // Unrolled, this loop has ptxas start so many reads of shared memory that it spills.
#pragma unroll 1
    for (int j = 0; j < kXVectors; ++j) {
      uint32_t a[2][2][4];
      fragments(reader, current, 0, 0, a[0]);
      fragments(reader, current, 1, 0, a[1]);
      const uint4* from = stage + vector_index(lane / kQuad, j, lane % kQuad);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 8 && !second_half) break;
        const uint4 v = from[8 * group * kRowVectors];
        const uint32_t b[4] = {v.x, v.y, v.z, v.w};
        Weights::Core::add(sums[0][group], a[0], b);
        Weights::Core::add(sums[1][group], a[1], b);
      }
      reader.shift(current, j);
    }
  }

  __syncthreads();  // The tables and stages are free.
  const TileOrigin again(op, {kXRows, kWRows});
  store_warp_tile(op, sums, again.x_row, again.w_row + warp_w);
}

template <class Weights, bool kLarge>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kDecodeTiles[kLarge];
  constexpr size_t kShared = Weights::kSharedBytes + 2 * kTile.x_rows * kQuad * Weights::kXVectors * 16;
  static_assert(kShared <= 99 * 1024, "the most that sm_86 and sm_89 give a block");
  launch("gemm_decode", gemm_decode_kernel<Weights, kTile.x_rows, kTile.w_rows>,
         {tile_count(op, kTile), kTile.w_rows, kShared}, device, op);
}

}  // namespace

void run_gemm_decode(const Operands& op, const Device& device) {
  with_decoder(op.problem.w.layout, [&](auto decoder) {
    using Weights = decltype(decoder);
    if constexpr (is_light(Weights::kCodeBits)) {
      if (op.plan.large) return launch_tile<Weights, true>(op, device);
    }
    launch_tile<Weights, false>(op, device);
  });
}

}  // namespace qk::cuda
