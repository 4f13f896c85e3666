// The grouped product for every pair of formats and any alignment, in one launch and without tensor cores.
//
// A thread block owns a tile of 8 rows of one group of x, and 32 rows of that group's w. In each step along
// k, a warp dequantizes 256 columns of one row of x into shared memory, and of its own four rows of w into
// registers, eight columns a lane. The lanes add up their accumulators at the end.
//
// The host does not know the offsets, so the grid has room for any. Tiles of x are numbered so that a group
// that starts at row r has those from r / 8 + its own number, which leaves each group enough. The rows past
// the last offset are one more group, which gets zeros.
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/octet.cuh"
#include "cuda/gemm/offsets.cuh"
#include "cuda/gemm/scaling.cuh"

namespace qk::cuda {
namespace {

constexpr int kXRows = 8, kWarpRows = 4, kWRows = kXRows * kWarpRows;
constexpr int kThreads = kXRows * kWarpSize, kStep = kOctet * kWarpSize;
static_assert(kXRows * kWarpRows == kWarpSize, "a lane stores one of its warp's results");

struct Shared {
  uint4 x[kXRows][2][kWarpSize];  // Each lane's eight floats, as two vectors.
  float x_table[kTableCodes], w_table[kTableCodes];
};

struct Groups {
  GroupedProduct problem;
  BlockFinder x_blocks, w_blocks;
  int64_t x_tiles;

  __device__ __forceinline__ int64_t first_tile(int64_t group) const {
    return group_start(problem, group) / kXRows + group;
  }

  // For valid offsets.
  __device__ __forceinline__ int64_t group_of(int64_t tile) const {
    int64_t low = 0, high = problem.groups;
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      first_tile(middle) <= tile ? low = middle : high = middle - 1;
    }
    return low;
  }
};

// The values that dequantize gives, or with kCodes the bare codes.
template <bool kCodes>
__device__ __forceinline__ void load_values(const Quantized& q, const BlockFinder& blocks, int64_t row,
                                            int64_t col, const float* table, float* values) {
  load_octet(q, blocks, row, col, table, kCodes ? 1.0f : row_scale(q, blocks, row), values);
  if (q.layout.element.inf_code == 0) return;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] = clamp(values[i], -kFloatMax, kFloatMax);
}

// The sum for this lane's result: row `lane / kWarpRows` of the tile's x, by row `lane % kWarpRows` of the
// warp's w. The whole block must call it.
template <class Accumulator>
__device__ __forceinline__ Accumulator multiply(const Groups& groups, const Quantized& w, int64_t x_row,
                                                int rows, int64_t w_row) {
  constexpr bool kExact = std::is_integral_v<Accumulator>;
  const Product& p = groups.problem.all;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  Shared& shared = *shared_memory<Shared>();
  if (p.x_is_quantized) fill_code_table(shared.x_table, p.x.layout.element);
  fill_code_table(shared.w_table, w.layout.element);

  // The loop over rows of w is not unrolled, to keep the code small, so it rotates these.
  Accumulator sums[kWarpRows][kXRows] = {};
#pragma unroll 1
  for (int64_t step = 0; step < p.k; step += kStep) {
    const int64_t col = step + lane * kOctet;
    float values[kOctet];
    __syncthreads();  // The tables are written, and the last step's x is read.
    if (warp < rows && col < p.k) {
      p.x_is_quantized ? load_values<kExact>(p.x, groups.x_blocks, x_row + warp, col, shared.x_table, values)
                       : load_octet(p.x_dense, p.k, x_row + warp, col, values);
      shared.x[warp][0][lane] = pack_vector<float>(values);
      shared.x[warp][1][lane] = pack_vector<float>(values + 4);
    }
    __syncthreads();  // This step's x is written.
    if (col >= p.k) continue;
#pragma unroll 1
    for (int j = 0; j < kWarpRows; ++j) {
      // Rows past the edge repeat the last one, and their sums are never stored.
      load_values<kExact>(w, groups.w_blocks, min_of(w_row + j, p.n - 1), col, shared.w_table, values);
#pragma unroll
      for (int row = 0; row < kXRows; ++row) {
        if (row >= rows) break;
        float x[kOctet], dot = 0.0f;  // Eight products of int8 add up exactly.
        unpack_vector<float>(shared.x[row][0][lane], x);
        unpack_vector<float>(shared.x[row][1][lane], x + 4);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) dot = fmaf(x[i], values[i], dot);
        const Accumulator sum = sums[0][row] + static_cast<Accumulator>(dot);
#pragma unroll
        for (int i = 1; i < kWarpRows; ++i) sums[i - 1][row] = sums[i][row];
        sums[kWarpRows - 1][row] = sum;
      }
    }
  }

  Accumulator own = 0;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) {
    if (i / kWarpRows >= rows) break;
    const Accumulator sum = reduce_lanes(sums[i % kWarpRows][i / kWarpRows], kWarpSize, Sum{});
    if (lane == i) own = sum;
  }
  return own;
}

// For Blackwell the registers of two blocks would make it spill.
template <class Accumulator>
__global__ void __launch_bounds__(kThreads, kCompiledArch >= 100 ? 1 : 2)
    gemm_grouped_kernel(const __grid_constant__ Groups groups) {
  const Product& p = groups.problem.all;
  const int lane = threadIdx.x % kWarpSize, row = lane / kWarpRows;
  // Blocks that run together share their rows of w.
  const int64_t tile = blockIdx.x % groups.x_tiles;
  const int64_t w_row = blockIdx.x / groups.x_tiles * kWRows + threadIdx.x / kWarpSize * kWarpRows;
  const int64_t col = w_row + lane % kWarpRows;
  const auto store = [&](int64_t x_row, int64_t end, float value) {
    if (x_row + row < end && col < p.n) store_float(p.out, p.out_dtype, (x_row + row) * p.n + col, value);
  };
  if (!offsets_are_valid(groups.problem)) return store(tile * kXRows, p.m, nan_of<float>());

  const int64_t group = groups.group_of(tile), end = group_end(groups.problem, group);
  const int64_t x_row = group_start(groups.problem, group) + (tile - groups.first_tile(group)) * kXRows;
  if (x_row >= end) return;
  if (group == groups.problem.groups) return store(x_row, end, 0.0f);

  const Quantized w = p.w.matrix(group);
  const int rows = min_of<int64_t>(kXRows, end - x_row);
  float value = static_cast<float>(multiply<Accumulator>(groups, w, x_row, rows, w_row));
  if (row >= rows || col >= p.n) return;
  if constexpr (std::is_integral_v<Accumulator>) {
    value = scaled_sum<true>(value, row_scale(p.x, groups.x_blocks, x_row + row),
                             row_scale(w, groups.w_blocks, col));
  }
  const float bias = p.bias.data != nullptr ? load_float(p.bias, group * p.n + col) : kNoBias;
  store(x_row, end, activate(__fadd_rn(value, bias), p.activation));
}

}  // namespace

void run_gemm_grouped(const GroupedProduct& problem, const Device& device) {
  const Product& p = problem.all;
  const Groups groups{problem, blocks_of(p.x_is_quantized ? p.x.layout : Layout{}), blocks_of(p.w.layout),
                      p.m / kXRows + problem.groups + 1};
  launch("gemm_grouped", is_exact_int8(p) ? gemm_grouped_kernel<int32_t> : gemm_grouped_kernel<float>,
         {groups.x_tiles * ceil_div(p.n, kWRows), kThreads, sizeof(Shared)}, device, groups);
}

}  // namespace qk::cuda
