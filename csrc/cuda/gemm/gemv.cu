// The product for up to 16 rows of x, which is bound by reading w.
//
// A block owns 32 or 64 rows of w and 8 or 16 rows of x. Its eight warps each take every eighth step along k,
// for all of those rows, and add up their sums at the end. Both operands go from global memory to registers,
// one step ahead of their use, which keeps 32 KB of w in flight on a multiprocessor with no barrier in the
// loop. x is read again by every block, from L2.
#include <algorithm>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"

namespace qk::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// Two fp16 values as two pairs of bf16 that add up to them exactly.
__device__ __forceinline__ void split_halves(uint32_t word, uint32_t& high, uint32_t& low) {
  const float2 v = unpack_pair<__half>(word);
  const uint32_t first = bit_cast<uint32_t>(v.x), second = bit_cast<uint32_t>(v.y);
  // A finite remainder is below 256. That of Inf is NaN, which fminf drops.
  const float first_rest = fminf(v.x - bit_cast<float>(first & 0xFFFF0000u), 256.0f);
  const float second_rest = fminf(v.y - bit_cast<float>(second & 0xFFFF0000u), 256.0f);
  high = __byte_perm(first, second, 0x7632);
  low = __byte_perm(bit_cast<uint32_t>(first_rest), bit_cast<uint32_t>(second_rest), 0x7632);
}

// Setting up reads these one after another. Asking for all of them first makes that one trip to memory.
__device__ __forceinline__ void prefetch_constants(const Operands& op, const TileOrigin& tile, int64_t col) {
  const Quantized w = op.problem.w.matrix(tile.matrix);
  const Dense& bias = op.problem.bias;
  const int64_t row = min_of(col, op.w.rows - 1);
  if (bias.data != nullptr)
    ptx::prefetch(static_cast<const uint8_t*>(bias.data) +
                  (tile.matrix * op.w.rows + row) * size_of(bias.dtype));
  if (!is_blocked(w.layout)) {
    ptx::prefetch(static_cast<const uint8_t*>(w.scale) + op.w.blocks.at(row, 0) * w.layout.scale.bytes());
  }
  if (w.layout.scale.is_two_level()) ptx::prefetch(w.global_scale);
  if (w.layout.element.kind == ElementKind::codebook) ptx::prefetch(kNf4.value + threadIdx.x % 16);
}

// Shared memory holds the tables and later the partial sums, and after either the terms of each column.
template <class Weights, int kXRows, int kWRows>
constexpr int kTermsStart = std::max(Weights::kSharedBytes, kWarps * kXRows * (kWRows + 4) * 4);

template <class Weights, int kXRows, int kWRows, bool kHalfX>
__global__ void __launch_bounds__(kThreads, 64 / kWRows) gemv_kernel(const __grid_constant__ Operands op) {
  using Core = typename Weights::Core;
  using Accumulator = typename Core::Accumulator;
  constexpr int kGroups = kXRows / 8, kWTiles = kWRows / 16, kXVectors = Weights::kXVectors;
  constexpr uint32_t kStride = kWarps * kQuad;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const TileOrigin tile(op, {kXRows, kWRows});
  if (tile.x_rows == 0) return;
  const uint32_t chunks = end_chunk(op);

  using Reader = typename Weights::template Reader<2 * kWTiles>;
  struct Step {
    typename Reader::Chunks w;
    uint4 x[kGroups][kXVectors];
  };
  Reader reader(op, tile, 0);
  const uint4* x_rows[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    x_rows[group] = reinterpret_cast<const uint4*>(tile.x_data(op, 8 * group + lane / kQuad));
  }

  // A chunk past the end repeats the last one until it is masked.
  Step next;
  const auto fetch = [&](uint32_t first) {
    const uint32_t chunk = min_of(first + lane % kQuad, chunks - 1);
    reader.fetch(chunk, next.w);
#pragma unroll
    for (int i = 0; i < kGroups * kXVectors; ++i) {
      next.x[i / kXVectors][i % kXVectors] =
          __ldg(x_rows[i / kXVectors] + size_t{chunk} * kXVectors + i % kXVectors);
    }
  };

  Accumulator sums[kWTiles][kGroups][4] = {};
  const auto multiply = [&](const Step& step) {
    reader.prepare(step.w);
#pragma unroll
    for (int j = 0; j < kXVectors; ++j) {
      uint32_t x[kGroups][4];
      [[maybe_unused]] uint32_t low[kGroups][4];
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        x[i / 4][i % 4] = word_of(step.x[i / 4][j], i % 4);
        if constexpr (kHalfX) split_halves(x[i / 4][i % 4], x[i / 4][i % 4], low[i / 4][i % 4]);
      }
#pragma unroll
      for (int t = 0; t < kWTiles; ++t) {
        uint32_t a[2][4];
        fragments(reader, step.w, t, j, a);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          Core::add(sums[t][group], a, x[group]);
          if constexpr (kHalfX) Core::add(sums[t][group], a, low[group]);
        }
      }
    }
  };

  const int64_t own_col = tile.w_row + threadIdx.x % kWRows;
  if (threadIdx.x < kWRows) prefetch_constants(op, tile, own_col);
  uint32_t first = first_chunk(op) + warp * kQuad;
  if (first < chunks) fetch(first);
  const ColumnTerms terms(op, tile.matrix, own_col);
  // On Blackwell the loop leaves no register for what only the epilogue needs.
  const bool tight = compiled_arch() >= 100;
  auto* parked =
      reinterpret_cast<ColumnTerms*>(shared_memory<uint8_t>() + kTermsStart<Weights, kXRows, kWRows>);
  if (tight && threadIdx.x < kWRows) parked[threadIdx.x] = terms;
  Weights::build_tables(op, tile, kWRows);
  __syncthreads();

#pragma unroll 1
  for (; first < chunks; first += kStride) {
    const Step current = masked(next, first + lane % kQuad < chunks);
    if (first + kStride < chunks) fetch(first + kStride);
    multiply(current);
  }

  // The partial sums, [warp][row of x][row of w], take the tables' place.
  constexpr int kPitch = kWRows + 4;
  __syncthreads();
  // ptxas cannot see through a shuffle, so what follows from this is computed again instead of being held.
  const uint32_t thread = tight ? __shfl_xor_sync(kFullWarp, threadIdx.x, 0) : threadIdx.x;
  const int own_warp = thread / kWarpSize;
  Accumulator* partial = shared_memory<Accumulator>();
#pragma unroll
  for (int i = 0; i < kWTiles * kGroups; ++i) {
    const int t = i / kGroups, group = i % kGroups;
    stash(partial + (own_warp * kXRows + 8 * group) * kPitch + 16 * t, kPitch, sums[t][group],
          thread % kWarpSize);
  }
  __syncthreads();

  // A warp stores four rows of 32 columns, so those of the block cover the tile at once.
  constexpr int kStripes = kWRows / kWarpSize;
  static_assert(kWarps / kStripes * kStripeRows >= kXRows);
  const TileOrigin again(op, {kXRows, kWRows});
  const int col = own_warp % kStripes * kWarpSize, shift = pair_shift(op);
  Stripe<Accumulator> stripe(op, again, again.w_row + col, tight ? parked[thread % kWRows] : terms,
                             op.plan.splits == 1);
  const int row = own_warp / kStripes * kStripeRows + stripe.own_row();
  if (row >= again.x_rows >> shift) return;
  const float factor = x_factor(op, stripe.first_row() + row);
  const Accumulator* from = partial + (row << shift) * kPitch + col + stripe.own_col();
  Sums<Accumulator> total{};
#pragma unroll
  for (int w = 0; w < kWarps; ++w, from += kXRows * kPitch) {
    total.add(from);
    if (shift != 0) total.add(from + kPitch);
  }
  stripe.store(row, total, factor);
  stripe.repair();
}

template <class Weights, bool kLarge, bool kHalfX>
void launch_tile(const Operands& op, const Device& device) {
  constexpr Tile kTile = kGemvTiles[kLarge];
  constexpr size_t kShared =
      kTermsStart<Weights, kTile.x_rows, kTile.w_rows> + kTile.w_rows * sizeof(ColumnTerms);
  static_assert(kShared <= kSharedForTwo);
  launch("gemv", gemv_kernel<Weights, kTile.x_rows, kTile.w_rows, kHalfX>,
         block_for_each_tile(op, kThreads, kShared), device, op);
}

template <class Weights, bool kHalfX = false>
void launch_gemv(const Operands& op, const Device& device) {
  op.plan.tile.x_rows == kGemvTiles[1].x_rows ? launch_tile<Weights, true, kHalfX>(op, device)
                                              : launch_tile<Weights, false, kHalfX>(op, device);
}

}  // namespace

void run_gemv(const Operands& op, const Device& device) {
  switch (op.plan.math) {
    case Math::int8:
      return launch_gemv<Direct<Math::int8>>(op, device);
    case Math::e4m3:
      return launch_gemv<Direct<Math::e4m3>>(op, device);
    case Math::e5m2:
      return launch_gemv<Direct<Math::e5m2>>(op, device);
    case Math::bfloat:
      return launch_gemv<Direct<Math::bfloat>>(op, device);
    default:
      return with_decoder(op.problem.w.layout, [&](auto decoder) {
        using Weights = decltype(decoder);
        [[maybe_unused]] const bool half =
            op.plan.x == PackAs::none && op.problem.x_dense.dtype == DType::float16;
        if constexpr (Weights::kLight) {
          if (half) return launch_gemv<Weights, true>(op, device);
        }
        launch_gemv<Weights>(op, device);
      });
  }
}

}  // namespace qk::cuda
