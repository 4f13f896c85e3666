// A cast of any shape, block and alignment, in three kernels: maxima, scales, codes.
//
// Scratch has a word for each block, which holds first its largest magnitude and then its multiplier, and
// after those a word for the tensor's largest magnitude. With zero points the first words hold the upper ends
// of the ranges, and as many follow that hold first the lower ends and then the zero points.
#include "cuda/cast/codec.cuh"
#include "cuda/cast/kernels.h"
#include "cuda/common/divider.h"

namespace qk::cuda {
namespace {

constexpr int kTurns = 16;  // Elements for each thread of block_maxima.

// Most maxima change nothing. Looking first keeps them from queueing at one address.
__device__ __forceinline__ void raise_to(int32_t* maximum, int32_t value) {
  if (value > *static_cast<volatile int32_t*>(maximum)) atomicMax(maximum, value);
}

// With zero points it runs twice, for the values whose sign bit is `sign`. A NaN counts for both.
//
// A warp reads a stretch of 32 * kTurns elements. A lane reports its maximum when it crosses into another
// block, and lanes that end in the same one report together.
__global__ void __launch_bounds__(kCastThreads)
    block_maxima(const __grid_constant__ Cast cast, const __grid_constant__ BlockFinder finder, int32_t sign,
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
    const bool on_side = !cast.layout.has_zero_point || (bits_of(values[turn]) & kSignBit) == sign;
    if (magnitude > kInfBits ? nan_spoils_block(cast) : on_side) amax = max_of(amax, magnitude);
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
  if (block >= blocks) return;
  int32_t* lower = scratch + blocks + 1;
  const Range range{scratch[block], cast.layout.has_zero_point ? lower[block] : 0};
  const Scale scale = make_scale(cast, block, range, global, true);
  scratch[block] = bits_of(scale.multiplier);
  if (cast.layout.has_zero_point) lower[block] = bits_of(scale.zero_point);
}

// A thread takes eight neighbours in a row, so no two threads share a byte of codes.
__global__ void __launch_bounds__(kCastThreads)
    cast_general(const __grid_constant__ Cast cast, const __grid_constant__ BlockFinder finder,
                 Divider row_octets, const int32_t* multipliers, const int32_t* zero_points) {
  const Layout& layout = cast.layout;
  load_codebook(layout.element);
  const int64_t row = row_octets.quotient(thread_in_grid());
  if (row >= layout.rows) return;
  const int64_t octet = thread_in_grid() - row * row_octets.divisor(), first = octet * kOctet;
  const int count = static_cast<int>(min_of(layout.cols - first, int64_t{kOctet})),
            bits = layout.element.bits;

  uint64_t codes = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int64_t index = row * layout.cols + first + i, block = finder.at(row, first + i);
    const float scale = bit_cast<float>(multipliers[block]);
    const float zero_point = layout.has_zero_point ? bit_cast<float>(zero_points[block]) : 0.0f;
    float quotient = load_float(cast.x, index);
    if (cast.smooth != nullptr) quotient /= cast.smooth[first + i];
    quotient /= divisor(scale);
    with_codec(layout, [&](auto codec) {
      if (cast.values != nullptr) {
        const float element =
            quotient != quotient ? quotient : round_to<codec.value>(quotient, zero_point, layout.element);
        store_float(cast.values, cast.x.dtype, index, scaled_value(element, scale, cast.x.dtype));
      } else if (scale == scale) {
        codes |= static_cast<uint64_t>(encode<codec.value>(quotient, zero_point, layout.element)) << i * bits;
      }
    });
  }
  if (cast.values != nullptr) return;
  uint8_t* target = cast.out.data + row * layout.row_bytes + octet * bits;
  const int bytes = static_cast<int>(packed_bytes(count, bits));
  for (int i = 0; i < bytes; ++i) target[i] = static_cast<uint8_t>(codes >> 8 * i);
}

}  // namespace

void launch_general_cast(const Cast& cast, int32_t* scratch, const Device& device) {
  const Layout& layout = cast.layout;
  const int64_t count = layout.rows * layout.cols, blocks = layout.blocks();
  const int ends = layout.has_zero_point ? 2 : 1;
  int32_t* lower = scratch + blocks + 1;
  const auto shape = [](int64_t threads) {
    return LaunchShape{ceil_div(threads, kCastThreads), kCastThreads, kCastSharedBytes};
  };
  zero(scratch, 4 * (ends * blocks + 1), device);
  if (count != 0 && (scales_need_values(cast) || nan_spoils_block(cast))) {
    for (int end = 0; end < ends; ++end) {
      launch("block_maxima", block_maxima, shape(round_up(ceil_div(count, kTurns), kWarpSize)), device, cast,
             BlockFinder(layout), end == 0 ? 0 : kSignBit, end == 0 ? scratch : lower, scratch + blocks);
    }
  }
  // Even without a block there may be a tensor scale to store.
  launch("block_scales", block_scales, shape(max_of(blocks, int64_t{1})), device, cast, scratch, blocks);
  if (count == 0) return;
  const int64_t row_octets = ceil_div(layout.cols, kOctet);
  launch("cast_general", cast_general, shape(layout.rows * row_octets), device, cast, BlockFinder(layout),
         Divider(row_octets), scratch, lower);
}

}  // namespace qk::cuda
