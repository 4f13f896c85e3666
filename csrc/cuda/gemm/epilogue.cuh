// Scales, bias, activation and the store, for the mma.sync kernels.
//
// Sums pass through shared memory, so that a thread owns four adjacent columns of the output and stores them
// at once. That also keeps this code in a rolled loop, compiled once for every dtype and activation.
#pragma once

#include "cuda/gemm/recompute.cuh"
#include "cuda/gemm/tiles.cuh"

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

__device__ __forceinline__ float w_factor(const Operands& op, uint32_t matrix, int64_t row) {
  if (op.plan.math == Math::int4 || op.plan.w == PackAs::dequantized) return 1.0f;
  if (op.w.factors != nullptr) return op.w.factors[row];
  if (prescales_blocks(op)) return 1 / kBlockPrescale;
  const float scale = row_scale(op.problem.w.matrix(matrix), op.w.blocks, row);
  return op.plan.math == Math::decode ? remaining_part(scale) : scale;
}

// What the epilogue needs of one column. A kernel may fetch it early.
struct ColumnTerms {
  float factor, bias;

  __device__ __forceinline__ ColumnTerms(const Operands& op, uint32_t matrix, int64_t col) {
    const int64_t safe = min_of(col, op.problem.n - 1);
    factor = w_factor(op, matrix, safe);
    bias = bias_of(op.problem, matrix, safe);
  }
};

// Four adjacent sums.
template <class Accumulator>
struct alignas(16) Sums {
  Accumulator at[4];

  __device__ __forceinline__ void add(const Accumulator* from) {
    const Sums more = *reinterpret_cast<const Sums*>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] += more.at[i];
  }
};

template <class Accumulator>
__device__ __forceinline__ Accumulator* partial_sums(const Operands& op, uint32_t split, int64_t row,
                                                     int64_t col) {
  return static_cast<Accumulator*>(op.partial_sums) +
         (split * op.problem.m + row) * ((op.problem.n + 3) & ~3) + col;
}

constexpr int kStripeLanes = 8;                        // That share a row.
constexpr int kStripeRows = kWarpSize / kStripeLanes;  // That a warp stores at once.

// A warp's 32 columns of a tile of up to 128 rows. Lane 8r + c has columns 4c to 4c + 3 of the rows that are
// r modulo 4. Columns past the edge store nothing.
template <class Accumulator>
class Stripe {
 public:
  // The whole warp must call it, lane i with the terms of column `first_col + i`. Unless the sums are
  // `whole`, they are stored as they are, for add_splits.cu.
  __device__ __forceinline__ Stripe(const Operands& op, const TileOrigin& tile, int64_t first_col,
                                    const ColumnTerms& terms, bool whole)
      : op_(op),
        first_row_(tile.x_row >> pair_shift(op)),
        col_(first_col + own_col()),
        matrix_(tile.matrix),
        whole_(whole) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors_[i] = __shfl_sync(kFullWarp, terms.factor, own_col() + i);
      biases_[i] = __shfl_sync(kFullWarp, terms.bias, own_col() + i);
    }
  }

  static __device__ __forceinline__ int own_col() { return threadIdx.x % kStripeLanes * 4; }
  static __device__ __forceinline__ int own_row() { return threadIdx.x / kStripeLanes % kStripeRows; }
  __device__ __forceinline__ int64_t first_row() const { return first_row_; }

  __device__ __forceinline__ void store(int row, const Sums<Accumulator>& sums, float row_factor) {
    const Product& p = op_.problem;
    if (col_ >= p.n) return;
    if (!whole_) {
      *reinterpret_cast<Sums<Accumulator>*>(
          partial_sums<Accumulator>(op_, blockIdx.y, first_row_ + row, col_)) = sums;
      return;
    }
    float values[4], row_factors[4];
    bool finite = true;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = static_cast<float>(sums.at[i]), row_factors[i] = row_factor;
      finite &= isfinite(values[i]);
    }
    if (!kExact && !finite) not_finite_ |= 1u << row / kStripeRows;
    finish<kExact>(values, row_factors, factors_, biases_, p.activation);
    store_values((first_row_ + row) * p.n + col_, values);
  }

  // Computes again the results beside any sum that came out Inf or NaN although it may be finite: because
  // scales were carried too large, or of an Inf code, which dequantizes to the largest finite value. Call it
  // last, when no accumulator is live.
  __device__ __forceinline__ void repair() {
    const Product& p = op_.problem;
    if (kExact || not_finite_ == 0) return;
    const bool x_has_inf = p.x_is_quantized && p.x.layout.element.inf_code != 0;
    if (!prescales_blocks(op_) && op_.plan.math != Math::int4 && p.w.layout.element.inf_code == 0 &&
        !x_has_inf)
      return;
#pragma unroll 1
    for (int i = 0; i < 4 * 32; ++i) {
      if ((not_finite_ >> i / 4 & 1) != 0 && col_ + i % 4 < p.n)
        recompute(op_, matrix_, first_row_ + i / 4 * kStripeRows + own_row(), col_ + i % 4);
    }
  }

 private:
  static constexpr bool kExact = std::is_integral_v<Accumulator>;

  // The compiler would split a plain store of a vector, to share its parts with the other branch.
  __device__ __forceinline__ void store_values(int64_t index, float (&values)[4]) const {
    const Product& p = op_.problem;
    const bool one_access = p.n % 4 == 0 && reinterpret_cast<uintptr_t>(p.out) % 16 == 0;
    if (size_of(p.out_dtype) == 2) {
      const auto round_to = [&](auto type) {
        using T = decltype(type);
        return uint2{pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3])};
      };
      const uint2 words = p.out_dtype == DType::float16 ? round_to(__half{}) : round_to(__nv_bfloat16{});
      uint16_t* to = static_cast<uint16_t*>(p.out) + index;
      if (one_access) return __stwb(reinterpret_cast<uint2*>(to), words);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col_ + i < p.n) to[i] = static_cast<uint16_t>((i < 2 ? words.x : words.y) >> i % 2 * 16);
      }
      return;
    }
    Sums<int32_t> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The conversion saturates, and gives 0 for NaN.
      words.at[i] = kExact && p.out_dtype == DType::int32 ? __float2int_rn(values[i]) : bits_of(values[i]);
    }
    int32_t* to = static_cast<int32_t*>(p.out) + index;
    if (one_access) return __stwb(reinterpret_cast<int4*>(to), bit_cast<int4>(words));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col_ + i < p.n) to[i] = words.at[i];
    }
  }

  const Operands& op_;
  int64_t first_row_, col_;
  uint32_t matrix_;
  bool whole_;
  float factors_[4], biases_[4];
  uint32_t not_finite_ = 0;  // A bit for each of the lane's rows.
};

// Writes mma accumulators for 16 rows of w by 8 rows of x to `to[x row * pitch + w row]`. A pitch of 4 modulo
// 32 has no bank conflicts.
template <class Accumulator>
__device__ __forceinline__ void stash(Accumulator* to, int pitch, const Accumulator (&sums)[4],
                                      int lane = threadIdx.x % kWarpSize) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[(lane % 4 * 2 + i % 2) * pitch + lane / 4 + i / 2 * 8] = sums[i];
}

constexpr int kStashPitch = kWarpSize + 4;
constexpr int kStashWords = kWarpSize * kStashPitch;  // For each warp.

// Stores a warp's 32 rows of w by 8 * kGroups packed rows of x, which start that far into the tile, through
// the start of shared memory.
template <class Accumulator, int kGroups>
__device__ __forceinline__ void store_warp_tile(const Operands& op, const Accumulator (&sums)[2][kGroups][4],
                                                const TileOrigin& tile, int x_offset, int w_offset) {
  constexpr int kPassGroups = kGroups < 4 ? kGroups : 4;
  const int lane = threadIdx.x % kWarpSize, shift = pair_shift(op);
  Accumulator* mine = shared_memory<Accumulator>() + threadIdx.x / kWarpSize * kStashWords;
  const int64_t first_col = tile.w_row + w_offset;
  Stripe<Accumulator> stripe(op, tile, first_col, ColumnTerms(op, tile.matrix, first_col + lane),
                             op.plan.splits == 1);
#pragma unroll
  for (int pass = 0; pass < kGroups / kPassGroups; ++pass) {
    const int packed = x_offset + pass * kWarpSize, start = packed >> shift;
    const int count = clamp(tile.x_rows - packed, 0, 8 * kPassGroups) >> shift;
    const float own_factor = lane < count ? x_factor(op, stripe.first_row() + start + lane) : 0.0f;
#pragma unroll
    for (int i = 0; i < 2 * kPassGroups; ++i) {
      stash(mine + i / 2 * 8 * kStashPitch + i % 2 * 16, kStashPitch,
            sums[i % 2][kPassGroups * pass + i / 2]);
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < count; first += kStripeRows) {
      const int row = first + stripe.own_row();
      const float factor = __shfl_sync(kFullWarp, own_factor, row);
      if (row >= count) continue;
      const Accumulator* from = mine + (row << shift) * kStashPitch + stripe.own_col();
      Sums<Accumulator> own = *reinterpret_cast<const Sums<Accumulator>*>(from);
      if (shift != 0) own.add(from + kStashPitch);
      stripe.store(start + row, own, factor);
    }
    __syncwarp();
  }
  stripe.repair();
}

}  // namespace qk::cuda
