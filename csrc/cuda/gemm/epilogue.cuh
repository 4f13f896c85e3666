// Scales, bias, activation and the store, for the mma.sync kernels.
//
// Sums pass through shared memory, so that a thread owns one column of the output and a warp stores adjacent
// elements. That also keeps this code in a rolled loop, compiled once for every dtype and activation.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/gemm/row_scale.cuh"
#include "cuda/gemm/scaling.cuh"

namespace qk::cuda {

// log2 of the packed rows that make one row of the output.
__device__ __forceinline__ int pair_shift(const Operands& op) { return op.plan.x == PackAs::bfloat_pair; }

// What a row's sums are still to be multiplied by, for x and for w.
__device__ __forceinline__ float x_factor(const Operands& op, int64_t row) {
  if (op.x.factors != nullptr) return op.x.factors[row];
  return op.problem.x_is_quantized && op.plan.math != Math::e4m3_blocks
             ? row_scale(op.problem.x, op.x.blocks, row)
             : 1.0f;
}

__device__ __forceinline__ float w_factor(const Operands& op, int64_t row) {
  if (op.w.factors != nullptr) return op.w.factors[row];
  if (prescales_blocks(op)) return 1 / kBlockPrescale;
  const float scale = row_scale(op.problem.w, op.w.blocks, row);
  return op.plan.math == Math::decode ? remaining_part(scale) : scale;
}

__device__ __forceinline__ float dequantized(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                             int64_t col) {
  const Layout& layout = q.layout;
  const int64_t block = blocks.at(row, col);
  const int32_t code = code_at(q.data + row * layout.row_bytes, col, layout.element.bits);
  return scaled_value(code_value(code, layout.element) - block_zero_point(q, block),
                      block_multiplier(q, block, tensor_scale(q)), DType::float32);
}

// One result, by fp32 arithmetic on dequantized values. It is slow, and only for a sum that came out Inf or
// NaN although the result may be finite: because of kBlockPrescale, or of an Inf code, which dequantizes to
// the largest finite value.
static __device__ __attribute__((noinline)) void recompute(const Operands& op, int64_t row, int64_t col,
                                                           float bias) {
  const Product& p = op.problem;
  float sum = 0.0f;
#pragma unroll 1
  for (int64_t i = 0; i < p.k && sum == sum; ++i) {
    const float x =
        p.x_is_quantized ? dequantized(p.x, op.x.blocks, row, i) : load_float(p.x_dense, row * p.k + i);
    sum = fmaf(x, dequantized(p.w, op.w.blocks, col, i), sum);
  }
  store_float(p.out, p.out_dtype, row * p.n + col, activate(sum + bias, p.activation));
}

// One thread's column of a tile of up to 128 rows. A column past the edge stores nothing.
template <class Accumulator>
class Column {
 public:
  __device__ __forceinline__ Column(const Operands& op, int64_t first_row, int64_t col)
      : op_(op), first_row_(first_row), col_(col) {
    const int64_t safe = min_of(col, op.problem.n - 1);
    factor_ = w_factor(op, safe);
    bias_ = op.problem.bias.data != nullptr ? load_float(op.problem.bias, safe) : kNoBias;
  }

  __device__ __forceinline__ void store(int row, Accumulator sum, float row_factor) {
    const Product& p = op_.problem;
    if (col_ >= p.n) return;
    const float scaled = scaled_sum<kExact>(static_cast<float>(sum), row_factor, factor_);
    const float value = activate(__fadd_rn(scaled, bias_), p.activation);
    const int64_t index = (first_row_ + row) * p.n + col_;
    if (kExact && p.out_dtype == DType::int32) {
      static_cast<int32_t*>(p.out)[index] = __float2int_rn(value);  // Saturates, and gives 0 for NaN.
    } else {
      store_float(p.out, p.out_dtype, index, value);
    }
    if constexpr (!kExact) {
      if (!isfinite(sum)) not_finite_ |= __uint128_t{1} << row;
    }
  }

  // Call it last, when no accumulator is live.
  __device__ __forceinline__ void repair() {
    const Product& p = op_.problem;
    if (kExact || not_finite_ == 0) return;
    const bool x_has_inf = p.x_is_quantized && p.x.layout.element.inf_code != 0;
    if (!prescales_blocks(op_) && p.w.layout.element.inf_code == 0 && !x_has_inf) return;
#pragma unroll 1
    for (int64_t row = first_row_; not_finite_ != 0; ++row, not_finite_ >>= 1) {
      if (not_finite_ % 2 != 0) recompute(op_, row, col_, bias_);
    }
  }

 private:
  static constexpr bool kExact = std::is_integral_v<Accumulator>;

  const Operands& op_;
  int64_t first_row_, col_;
  float factor_, bias_;
  __uint128_t not_finite_ = 0;  // A bit for each row.
};

// Writes mma accumulators for 16 rows of w by 8 rows of x to `to[x row * pitch + w row]`. A pitch of 4 modulo
// 32 has no bank conflicts.
template <class Accumulator>
__device__ __forceinline__ void stash(Accumulator* to, int pitch, const Accumulator (&sums)[4]) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 4; ++i) to[(lane % 4 * 2 + i % 2) * pitch + lane / 4 + i / 2 * 8] = sums[i];
}

constexpr int kStashPitch = kWarpSize + 4;
constexpr int kStashWords = kWarpSize * kStashPitch;  // For each warp.

// Stores a warp's 32 rows of w by 8 * kGroups packed rows of x, through the start of shared memory.
template <class Accumulator, int kGroups>
__device__ __forceinline__ void store_warp_tile(const Operands& op, const Accumulator (&sums)[2][kGroups][4],
                                                int64_t x_row, int64_t w_row) {
  const int lane = threadIdx.x % kWarpSize, shift = pair_shift(op);
  Accumulator* mine = shared_memory<Accumulator>() + threadIdx.x / kWarpSize * kStashWords;
  const int64_t first_row = x_row >> shift;
  Column<Accumulator> column(op, first_row, w_row + lane);
#pragma unroll
  for (int pass = 0; pass < kGroups / 4; ++pass) {
    const int start = pass * kWarpSize >> shift;
    const int count =
        min_of<int64_t>(kWarpSize >> shift, max_of<int64_t>(op.problem.m - first_row - start, 0));
    const float factor = lane < count ? x_factor(op, first_row + start + lane) : 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      stash(mine + i / 2 * 8 * kStashPitch + i % 2 * 16, kStashPitch, sums[i % 2][4 * pass + i / 2]);
    }
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < count; ++row) {
      const Accumulator* from = mine + (row << shift) * kStashPitch + lane;
      const Accumulator sum = shift == 0 ? from[0] : from[0] + from[kStashPitch];
      column.store(start + row, sum, __shfl_sync(kFullWarp, factor, row));
    }
    __syncwarp();
  }
  column.repair();
}

// The tile of this block. Blocks that run together cover a band of 8 tiles of x, so they share rows in L2.
struct TileOrigin {
  int64_t x_row, w_row;

  __device__ __forceinline__ TileOrigin(const Operands& op, Tile tile) {
    constexpr uint32_t kBand = 8;
    const uint32_t x_tiles = ceil_div(op.x.rows, tile.x_rows), w_tiles = ceil_div(op.w.rows, tile.w_rows);
    const uint32_t block = ptx::block_index(), first = block / w_tiles / kBand * kBand,
                   index = block - first * w_tiles;
    const uint32_t height = min_of(kBand, x_tiles - first);
    x_row = int64_t{first + index % height} * tile.x_rows;
    w_row = int64_t{index / height} * tile.w_rows;
  }
};

inline int64_t tile_count(const Operands& op, Tile tile) {
  return ceil_div(op.x.rows, tile.x_rows) * ceil_div(op.w.rows, tile.w_rows);
}

}  // namespace qk::cuda
