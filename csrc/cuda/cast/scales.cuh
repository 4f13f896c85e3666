// A cast's scales: from what a kernel saw of a block to what is stored, and to what divides its values.
#pragma once

#include "cuda/cast/cast_plan.h"
#include "cuda/common/reduce.cuh"
#include "formats/scale.h"

namespace qk::cuda {

// In memory, because a table indexed at run time cannot live in registers.
static __device__ const Codebook kNf4 = nf4_codebook();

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

// The whole block must call these three.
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

__device__ __forceinline__ bool is_first_thread() { return blockIdx.x == 0 && threadIdx.x == 0; }

// The tensor's scale above e4m3 block scales, which the grid's first thread also stores.
__device__ __forceinline__ float make_global_scale(const Cast& cast, int32_t tensor_amax) {
  if (!cast.layout.scale.is_two_level()) return 1.0f;
  const auto* given = static_cast<const float*>(cast.given.data);
  const float global = given ? checked_scale(*given) : global_scale(tensor_amax, cast.layout);
  if (cast.out.global_scale != nullptr && is_first_thread()) *cast.out.global_scale = global;
  return global;
}

__device__ __forceinline__ int32_t load_scale(const void* scales, const ScaleType& kind, int64_t block) {
  if (kind.is_fp32()) return static_cast<const int32_t*>(scales)[block];
  return static_cast<const uint8_t*>(scales)[block];
}

__device__ __forceinline__ void store_scale(const Cast& cast, int64_t block, int32_t stored) {
  if (cast.out.scale == nullptr) return;
  if (cast.layout.scale.is_fp32()) {
    static_cast<int32_t*>(cast.out.scale)[block] = stored;
  } else {
    static_cast<uint8_t*>(cast.out.scale)[block] = static_cast<uint8_t>(stored);
  }
}

// The multiplier of a block, whose scale is also stored if `store`. `amax` counts NaN only where
// nan_spoils_block().
__device__ __forceinline__ float make_scale(const Cast& cast, int64_t block, int32_t amax, float global,
                                              bool store) {
  const ScaleType kind = cast.layout.scale;
  int32_t stored;
  if (scales_need_values(cast)) {
    stored = dynamic_scale<float>(amax, cast.layout, global);
  } else {
    stored = load_scale(cast.given.data, kind, cast.given.per_block ? block : 0);
    if (kind.is_fp32()) stored = bits_of(checked_scale(bit_cast<float>(stored)));
  }
  if (amax > kInfBits) stored = kind.code.nan_code;
  if (store) store_scale(cast, block, stored);
  return multiplier<float>(stored, cast.layout, global);
}

// Divides many values by one scale, in three instructions each instead of about ten.
//
// No step of divide() overflows for a value up to kLargest and a divisor in [2^-40, 2^40], and one that
// underflows leaves a quotient too small for any element but zero. Other divisors are brought into that range
// by a power of two, `boost`. A value beyond kLargest saturates every element, so it can be clamped.
struct Scale {
  static constexpr float kLargest = 0x1p60f;

  float multiplier, boost, boosted, reciprocal;

  __device__ __forceinline__ explicit Scale(float value) : multiplier(value) {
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

}  // namespace qk::cuda
