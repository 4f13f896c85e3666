// Which kernel does a cast, and with what grid. These are pure functions: they read no memory and need no
// GPU.
#pragma once

#include "cuda/common/device.h"

namespace qk::cuda {

// The fast kernels work in chunks: 32 bytes of one row of x, which is two 16-byte loads and one cache sector.
// That is enough elements to hide the cost of a scale, and no more than the smallest standard block.
constexpr int kChunkBytes = 32;

constexpr int kCastThreads = 256;
constexpr int kFlatBlocksPerSm = 3;  // All resident at once. A fourth would make the kernel spill.
constexpr int kHeldChunks = 4;       // What a thread of the tiled kernel has registers for.
constexpr int kMaxFusedThreads = 512;
constexpr int kCastSharedBytes = 512;

// Whether a NaN makes its block's scale NaN. Otherwise it stays in its place, and is left out of maxima.
QK_INLINE bool nan_spoils_block(const Cast& cast) {
  return cast.given.data == nullptr || (cast.values == nullptr && cast.layout.element.nan_code == 0);
}

// Whether the values decide the scales, NaN aside.
QK_INLINE bool scales_need_values(const Cast& cast) {
  return cast.given.data == nullptr || cast.layout.scale.is_two_level();
}

// Who needs to agree on a scale.
enum class Scope : int32_t {
  lanes,   // A block is the chunks of neighbouring lanes of a warp.
  team,    // A block belongs to a team of threads: see reduce.cuh.
  tensor,  // There is one block, and its scale is known before the kernel starts.
};

struct CastPlan {
  // `staged` writes rotated fp32 rows to scratch, for a plain cast to read.
  enum class Kernel { flat, tiled, general, staged } kernel = Kernel::general;
  Scope scope = Scope::team;
  int team = 1;  // Threads for each block of the format.
  int threads = kCastThreads;
  int64_t blocks = 0;
  int maxima_before = 0;  // Thread blocks of an earlier pass that finds the tensor's range.
  // The tensor has one given scale that a NaN would spoil. The kernel assumes there is none, reports what it
  // saw, and another undoes its work if need be.
  bool check_after = false;
  int64_t scratch_bytes = 0;  // If `staged`, without the plain cast's, and a multiple of 64.
};

CastPlan plan_cast(const Cast& cast, const DeviceInfo& gpu);

// The plain cast that finishes the work from fp32 rows in scratch. Null is as aligned as scratch, and so
// stands for it when only a size is wanted.
Cast cast_of_rows(Cast cast, const void* rows);

struct FusedPlan {
  // `staged` and `general` write fp32 rows to scratch, by chunks or by elements, for a plain cast to read.
  enum class Kernel { one_pass, staged, general } kernel = Kernel::general;
  Scope scope = Scope::team;
  int lanes = 1;
  int threads = 0;
  int64_t blocks = 0;
  size_t shared_bytes = kCastSharedBytes;
  bool check_after = false;
  int64_t scratch_bytes = 0;  // Without the plain cast's. A multiple of 64.
};

FusedPlan plan_fused(const FusedCast& fused, const DeviceInfo& gpu);

// Whether each 16 bytes of the output come from whole, aligned bytes of codes under one scale.
bool dequantizes_by_vectors(const Quantized& q, const void* out, DType out_dtype);

bool rotates_by_chunks(const Hadamard& problem);

}  // namespace qk::cuda
