// A cast's scales: from what a kernel saw of a block to what is stored, and to what divides its values.
#pragma once

#include "cuda/cast/cast_plan.h"
#include "cuda/common/quantized.cuh"
#include "cuda/common/reduce.cuh"

namespace qk::cuda {

// One look-up in place of a binary search. [-1, 1] is cut into cells narrower than any gap between two of the
// codebook's bounds, so a value in a cell takes its `entry`, or the next if it is above `upper`.
constexpr int kCells = 33;
constexpr float kCellReach = 0.035f;  // From its centre: half of 1/16, and a margin for rounding.

struct alignas(8) Cell {
  float upper;
  int32_t entry;
};

constexpr bool cells_are_narrow(const Codebook& book) {
  for (int i = 1; i < 15; ++i) {
    if (book.upper[i] - book.upper[i - 1] <= 2 * kCellReach) return false;
  }
  return true;
}
static_assert(cells_are_narrow(nf4_codebook()));

// The start of every cast kernel's shared memory.
struct alignas(128) CastShared {
  int32_t maxima[16];
  float sums[16];
  float entries[16];
  Cell cells[kCells];
};
static_assert(sizeof(CastShared) == kCastSharedBytes && kMaxFusedThreads <= 16 * kWarpSize);

// The whole block must call it.
__device__ __forceinline__ void load_codebook(const Element& element) {
  if (element.kind != ElementKind::codebook) return;
  CastShared& shared = *shared_memory<CastShared>();
  if (threadIdx.x < 16) shared.entries[threadIdx.x] = kNf4.value[threadIdx.x];
  for (int i = threadIdx.x; i < kCells; i += blockDim.x) {
    const float least = static_cast<float>(i) * (2.0f / (kCells - 1)) - 1.0f - kCellReach;
    const int32_t entry = min_of(encode_codebook(least, [](int32_t index) { return kNf4.upper[index]; }), 14);
    shared.cells[i] = {kNf4.upper[entry], entry};
  }
  __syncthreads();
}

// The whole block must call this and the other reductions through shared memory.
__device__ __forceinline__ int32_t team_max(int32_t value, int team) {
  return reduce_team(value, team, Max{}, shared_memory<CastShared>()->maxima);
}

// The largest of the maxima that the thread blocks of an earlier kernel left; 0 if there are none.
__device__ __forceinline__ int32_t gather_maxima(const int32_t* maxima, int count) {
  if (count == 0) return 0;
  int32_t amax = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) amax = max_of(amax, maxima[i]);
  return team_max(amax, blockDim.x);
}

// What decides a block's scale, as magnitude_bits(). With zero points it is the two ends that formats/scale.h
// defines. Without, `above` is the largest magnitude of either sign, and `below` stays 0. `above` is NaN if
// there is one and nan_spoils_block().
struct Range {
  int32_t above, below;
};

__device__ __forceinline__ Range lanes_range(Range own, int lanes, const Cast& cast) {
  return {reduce_lanes(own.above, lanes, Max{}),
          cast.layout.has_zero_point ? reduce_lanes(own.below, lanes, Max{}) : 0};
}

__device__ __forceinline__ Range team_range(Range own, int team, const Cast& cast) {
  return {team_max(own.above, team), cast.layout.has_zero_point ? team_max(own.below, team) : 0};
}

// From the `count` upper ends that tensor_maxima left, and with zero points as many lower ones after them.
__device__ __forceinline__ Range gather_range(const int32_t* maxima, int count, const Cast& cast) {
  return {gather_maxima(maxima, count),
          cast.layout.has_zero_point ? gather_maxima(maxima + count, count) : 0};
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kCastThreads + threadIdx.x;
}

__device__ __forceinline__ bool is_first_thread() { return blockIdx.x == 0 && threadIdx.x == 0; }

// The tensor's scale above two-level block scales, which the grid's first thread also stores.
__device__ __forceinline__ float make_global_scale(const Cast& cast, int32_t tensor_amax) {
  if (!cast.layout.scale.is_two_level()) return 1.0f;
  const auto* given = static_cast<const float*>(cast.given.data);
  const float global = given ? checked_scale(*given) : global_scale(tensor_amax, cast.layout);
  if (cast.out.global_scale != nullptr && is_first_thread()) *cast.out.global_scale = global;
  return global;
}

// Divides many values by one scale, in three instructions each instead of about ten.
//
// No step of divide() overflows for a value up to kLargest and a divisor in [2^-40, 2^40], and one that
// underflows leaves a quotient too small for any element but zero. Other divisors are brought into that range
// by a power of two, `boost`. A value beyond kLargest saturates every element, so it can be clamped.
struct Scale {
  static constexpr float kLargest = 0x1p60f;

  float multiplier, zero_point, boost, boosted, reciprocal;

  __device__ __forceinline__ explicit Scale(float value, float zero = 0.0f)
      : multiplier(value), zero_point(zero) {
    const int32_t inverse_power = max_of(0x7F000000 - (bits_of(value) & kInfBits), 0x00800000);
    boost = value >= 0x1p-40f && value <= 0x1p40f ? 1.0f : bit_cast<float>(inverse_power);
    boosted = divisor(value) * boost;
    reciprocal = __frcp_rn(boosted);
  }

  // Whether values up to `peak` must go through prepare() first.
  __device__ __forceinline__ bool must_prepare(int32_t peak) const {
    return boost != 1.0f || peak > bits_of(kLargest);
  }

  __device__ __forceinline__ float prepare(float value) const {
    return clamp(value * boost, -kLargest, kLargest);
  }

  // One Newton step from a correctly rounded reciprocal gives the correctly rounded quotient, which the tests
  // check on every pair of mantissas that could go wrong. The signs are arranged so that -0 stays -0.
  __device__ __forceinline__ float divide(float value) const {
    const float estimate = value * reciprocal;
    return fmaf(-fmaf(estimate, boosted, -value), reciprocal, estimate);
  }
};

// Makes a block's scale and zero point, or takes the given ones, and stores them if `store`.
__device__ __forceinline__ Scale make_scale(const Cast& cast, int64_t block, Range range, float global,
                                            bool store) {
  const Layout& layout = cast.layout;
  const GivenScale& given = cast.given;
  int32_t stored;
  if (!scales_need_values(cast)) {
    const int64_t entry = given.per_block ? block : 0;
    stored =
        given_scale<float>(layout.scale.is_power_of_two() ? static_cast<const uint8_t*>(given.data)[entry]
                                                          : static_cast<const int32_t*>(given.data)[entry],
                           layout.scale);
  } else if (layout.has_zero_point) {
    stored = encode_scale(range_ratio<float>(range.above, range.below, layout.element), layout.scale.code);
  } else {
    stored = dynamic_scale<float>(range.above, layout, global);
  }
  if (range.above > kInfBits) stored = layout.scale.code.nan_code;
  store = store && cast.out.scale != nullptr;
  if (store) store_scale(cast.out.scale, layout.scale, block, stored);
  const float value = multiplier<float>(stored, layout, global);
  if (!layout.has_zero_point) return Scale(value);

  const float zero_point = given.zero_point != nullptr
                               ? given.zero_point[given.zero_point_per_block ? block : 0]
                               : zero_point_of<float>(range.below, value, layout.element);
  if (store) cast.out.zero_point[block] = static_cast<int8_t>(zero_point);
  return Scale(value, zero_point);
}

}  // namespace qk::cuda
