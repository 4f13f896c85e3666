// The tiled product of bf16 x and weights that are decoded in registers.
//
// A warp owns 32 rows of w and all of the tile's rows of x, so each weight is read and decoded once a block,
// and only x goes through shared memory. A step is four chunks of each row, and w is fetched one step ahead.
// A stage holds two vectors of each chunk, which is half a step unless codes have 8 bits, for a band of 64
// rows of x. The two vectors make a whole sector of memory, so a taller tile takes its bands in turn.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"

namespace qk::cuda {
namespace {

constexpr int kWRows = kDecodeTiles[0].w_rows, kThreads = kWRows;
constexpr int kBandRows = kDecodeTiles[0].x_rows, kRowVectors = 2 * kQuad;  // In a stage.
constexpr int kStageVectors = kBandRows * kRowVectors;

template <class Weights, int kXRows>
__global__ void __launch_bounds__(kThreads, 2) gemm_decode_kernel(const __grid_constant__ Operands op) {
  constexpr int kXVectors = Weights::kXVectors, kStepPairs = kXVectors / 2;
  constexpr int kBands = kXRows / kBandRows, kBandGroups = kBandRows / 8;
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

  const uint8_t* x_tile = pinned(tile.x_data(op, 0));
  const uint32_t x_pitch = op.x.pitch, x_end = tile.x_rows * x_pitch - 16;
  // `pair` counts the pairs of vectors from the start of the row.
  const auto stage_of = [&](uint32_t pair, int band) {
    return stages + (pair * kBands + band) % 2 * kStageVectors;
  };
  const auto fetch_x = [&](uint32_t pair, int band) {
    const uint32_t chunk = pair / kStepPairs * kQuad + lane % kQuad;
    const uint32_t j = pair % kStepPairs * 2 + threadIdx.x / kQuad % 2, first = threadIdx.x / kRowVectors;
    // Opaque, or each row's part of the sum would be kept in a register of its own.
    const uint32_t from = ptx::keep_or_zero(first * x_pitch + (chunk * kXVectors + j) * 16, chunk < chunks);
    uint4* to = stage_of(pair, band) + vector_index(first, j, lane % kQuad);
#pragma unroll
    for (int row = 0; row < kBandRows; row += kThreads / kRowVectors) {
      // Rows past the edge get the last vector of the tile, and their sums are never stored.
      const uint32_t offset = min_of(from + (band * kBandRows + row) * x_pitch, x_end);
      ptx::copy_async(to + row * kRowVectors, x_tile + offset, chunk < chunks);
    }
    ptx::commit_copies();
  };

  if (first_step < steps) {
    fetch_w(first_step);
    fetch_x(first_step * kStepPairs, 0);
  }
  Weights::build_tables(op, tile, kWRows);
  __syncthreads();

  float sums[2][kBands * kBandGroups][4] = {};
#pragma unroll 1
  for (uint32_t step = first_step; step < steps; ++step) {
    typename Reader::Chunks current = masked(next, step * kQuad + lane % kQuad < chunks);
    if (step + 1 < steps) fetch_w(step + 1);
    reader.prepare(current);

    // Unrolled, this loop has ptxas start so many reads of shared memory that it spills.
#pragma unroll 1
    for (int i = 0; i < kStepPairs; ++i) {
      const uint32_t pair = step * kStepPairs + i;
      uint32_t a[2][2][2][4];  // For each vector and each 16 rows of w, those of two instructions.
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::wait_copies<0>();
        __syncthreads();  // This stage has arrived, and the other is free.
        if (band + 1 < kBands) {
          fetch_x(pair, band + 1);
        } else if (pair + 1 < steps * kStepPairs) {
          fetch_x(pair + 1, 0);
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (band == 0) {
            fragments(reader, current, 0, 0, a[j][0]);
            fragments(reader, current, 1, 0, a[j][1]);
            reader.shift(current, 2 * i + j);
          }
          const uint4* from = stage_of(pair, band) + vector_index(lane / kQuad, j, lane % kQuad);
#pragma unroll
          for (int group = 0; group < kBandGroups; ++group) {
            const int index = band * kBandGroups + group;
            // Besides saving work, the branch keeps ptxas from running so far ahead that it spills.
            if (index % 4 == 2 && 8 * index >= tile.x_rows) break;
            const uint4 v = from[8 * group * kRowVectors];
            const uint32_t b[4] = {v.x, v.y, v.z, v.w};
            Weights::Core::add(sums[0][index], a[j][0], b);
            Weights::Core::add(sums[1][index], a[j][1], b);
          }
        }
      }
    }
  }

  __syncthreads();  // The tables and stages are free.
  store_warp_tile(op, sums, TileOrigin(op, {kXRows, kWRows}), 0, warp_w);
}

template <class Weights, bool kLarge>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kDecodeTiles[kLarge];
  constexpr size_t kShared = Weights::kSharedBytes + 2 * kStageVectors * 16;
  static_assert(kTile.w_rows == kWRows && kShared <= kSharedForTwo);
  launch("gemm_decode", gemm_decode_kernel<Weights, kTile.x_rows>, block_for_each_tile(op, kThreads, kShared),
         device, op);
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
