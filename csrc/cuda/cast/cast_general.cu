// A cast of any shape, block and alignment, in three kernels: maxima, scales, codes.
//
// Scratch has a word for each block, which holds first its largest magnitude and then its multiplier, and
// after those a word for the tensor's largest magnitude.
#include "cuda/cast/codec.cuh"
#include "cuda/cast/kernels.h"
#include "cuda/common/divider.h"

namespace qk::cuda {
namespace {

constexpr int kTurns = 16;  // Elements for each thread of block_maxima.
constexpr int kGroup = 4;   // Codes that fill whole bytes at every width.

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kCastThreads + threadIdx.x;
}

// Most maxima change nothing. Looking first keeps them from queueing at one address.
__device__ __forceinline__ void raise_to(int32_t* maximum, int32_t value) {
  if (value > *static_cast<volatile int32_t*>(maximum)) atomicMax(maximum, value);
}

// A warp reads a stretch of 32 * kTurns elements. A lane reports its maximum when it crosses into another
// block, and lanes that end in the same one report together.
__global__ void __launch_bounds__(kCastThreads)
    block_maxima(const __grid_constant__ Cast cast, const __grid_constant__ BlockFinder finder,
                 int32_t* maxima, int32_t* tensor_maximum) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t count = cast.layout.rows * cast.layout.cols,
                start = (thread_in_grid() - lane) * kTurns + lane;
  if (start - lane >= count) return;
  // Past the end, the last element stands in: seeing it twice changes no maximum.
  const auto index = [&](int turn) { return min_of(start + turn * kWarpSize, count - 1); };
  float values[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) values[turn] = load_float(cast.x, index(turn));

  int64_t block = finder.at(index(0));
  int32_t amax = 0, overall = 0;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (const int64_t next = finder.at(index(turn)); next != block) {
      raise_to(maxima + block, amax);
      block = next;
      amax = 0;
    }
    if (cast.smooth != nullptr) values[turn] /= cast.smooth[finder.cols().remainder(index(turn))];
    const int32_t magnitude = magnitude_bits(values[turn]);
    if (magnitude <= kInfBits || nan_spoils_block(cast)) amax = max_of(amax, magnitude);
    overall = max_of(overall, magnitude);
  }
  const bool with_first = block == __shfl_sync(kFullWarp, block, 0);
  const int32_t shared_amax = reduce_lanes(with_first ? amax : 0, kWarpSize, Max{});
  if (lane == 0 || !with_first) raise_to(maxima + block, with_first ? shared_amax : amax);
  if (cast.layout.scale.is_two_level()) {
    overall = reduce_lanes(overall, kWarpSize, Max{});
    if (lane == 0) raise_to(tensor_maximum, overall);
  }
}

__global__ void __launch_bounds__(kCastThreads)
    block_scales(const __grid_constant__ Cast cast, int32_t* scratch, int64_t blocks) {
  const float global = make_global_scale(cast, scratch[blocks]);
  const int64_t block = thread_in_grid();
  if (block < blocks) scratch[block] = bits_of(make_scale(cast, block, scratch[block], global, true));
}

// A thread takes four neighbours in a row, so no two threads share a byte of codes.
__global__ void __launch_bounds__(kCastThreads)
    cast_general(const __grid_constant__ Cast cast, const __grid_constant__ BlockFinder finder,
                 Divider row_groups, const int32_t* multipliers) {
  const Layout& layout = cast.layout;
  load_codebook(layout.element);
  const int64_t row = row_groups.quotient(thread_in_grid());
  if (row >= layout.rows) return;
  const int64_t group = thread_in_grid() - row * row_groups.divisor(), first = group * kGroup;
  const int count = static_cast<int>(min_of(layout.cols - first, int64_t{kGroup}));

  Floats<kGroup> values, scales;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const int64_t col = first + min_of(i, count - 1);
    values.at[i] = load_float(cast.x, row * layout.cols + col);
    scales.at[i] = bit_cast<float>(multipliers[finder.at(row, col)]);
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if (cast.smooth != nullptr) values.at[i] /= cast.smooth[first + min_of(i, count - 1)];
    values.at[i] /= divisor(scales.at[i]);
  }

  if (cast.values != nullptr) {
    round_all(values, kNanBits, layout.element);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float value = scaled_value(values.at[i], scales.at[i], cast.x.dtype);
      if (i < count) store_float(cast.values, cast.x.dtype, row * layout.cols + first + i, value);
    }
    return;
  }
  const int bits = layout.element.bits;
  uint32_t codes = encode_all(values, layout.element).words[0];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if (i >= count || scales.at[i] != scales.at[i]) codes &= ~(((1u << bits) - 1) << i * bits);
  }
  uint8_t* target = cast.out.data + row * layout.row_bytes + group * (kGroup * bits / 8);
  const int bytes = static_cast<int>(packed_bytes(count, bits));
  for (int i = 0; i < bytes; ++i) target[i] = static_cast<uint8_t>(codes >> 8 * i);
}

}  // namespace

void launch_general_cast(const Cast& cast, int32_t* scratch, const Device& device) {
  const Layout& layout = cast.layout;
  const int64_t count = layout.rows * layout.cols, blocks = layout.row_blocks * layout.col_blocks;
  const auto shape = [](int64_t threads) {
    return LaunchShape{ceil_div(threads, kCastThreads), kCastThreads, kCastSharedBytes};
  };
  zero(scratch, 4 * (blocks + 1), device);
  if (count != 0 && (scales_need_values(cast) || nan_spoils_block(cast))) {
    launch("block_maxima", block_maxima, shape(round_up(ceil_div(count, kTurns), kWarpSize)), device, cast,
           BlockFinder(layout), scratch, scratch + blocks);
  }
  // Even without a block there may be a tensor scale to store.
  launch("block_scales", block_scales, shape(max_of(blocks, int64_t{1})), device, cast, scratch, blocks);
  if (count == 0) return;
  const int64_t row_groups = ceil_div(layout.cols, kGroup);
  launch("cast_general", cast_general, shape(layout.rows * row_groups), device, cast, BlockFinder(layout),
         Divider(row_groups), scratch);
}

}  // namespace qk::cuda
