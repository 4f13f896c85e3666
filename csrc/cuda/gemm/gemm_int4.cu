// The product of bf16 or fp16 x and 4-bit integers, for any number of rows.
//
// A block owns 128 rows of w and 8 to 64 rows of x, and a warp 32 of those rows of w. cp.async fills a ring
// of stages, each 128 columns of both. ldmatrix gives a lane one word, eight codes, of each chunk of 32, and
// bit operations turn the word into eight exact values of `code - zero point`. The tensor cores add up a span
// of columns that share a scale, and the scale multiplies that sum in fp32. So no weight is ever rounded.
#include <algorithm>
#include <iterator>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/int4_scales.cuh"

namespace qk::cuda {
namespace {

using namespace int4_scales;

constexpr int kWRows = kInt4Tiles[0].w_rows, kThreads = kWRows;
constexpr int kXRowVectors = 4 * kStepChunks;

// A nibble with its sign bit flipped is code + 8. Alone in the low byte of a 16-bit float, it is that many
// times the least subnormal, or 16 times as many from the upper nibble. One fused multiply-add by a power of
// two then gives (code - zero point) * kUnit, which is exact for any int8 zero point.
template <class T>
struct Nibbles {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr float kUnit = kHalf ? 0x1p-9f : 0x1p-6f;
  static constexpr uint32_t kLower = kHalf ? 0x78007800 : 0x7F007F00;     // 2^15 or 2^127, twice.
  static constexpr uint32_t kUpper = kHalf ? 0x68006800 : 0x7D007D00;     // A sixteenth of that.
  static constexpr uint32_t kUnits120 = kHalf ? 0x33803380 : 0x3FF03FF0;  // 120 * kUnit, twice.

  const uint32_t signs[2] = {pinned(0x00080008), pinned(0x00800080)};

  static __device__ __forceinline__ uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return kHalf ? ptx::fma_half2(a, b, c) : ptx::fma_bfloat2(a, b, c);
  }

  // -(zero point + 8) * kUnit for bytes 0 and 2. With its sign bit flipped, a byte is zero point + 128.
  __device__ __forceinline__ uint32_t offsets(uint32_t zero_points) const {
    return fma(ptx::mask_and_flip(zero_points, 0x00FF00FF, signs[1]), kLower | 0x80008000, kUnits120);
  }

  // Codes i and i + 4 of a word.
  __device__ __forceinline__ uint32_t pair(uint32_t word, int i, uint32_t offset) const {
    const uint32_t bits = ptx::mask_and_flip(word >> i / 2 * 8, 0x000F000F << i % 2 * 4, signs[i % 2]);
    return fma(bits, i % 2 == 0 ? kLower : kUpper, offset);
  }

  static __device__ __forceinline__ void multiply(float (&c)[4], const uint32_t (&a)[4],
                                                  const uint32_t (&b)[2]) {
    kHalf ? ptx::mma_half(c, a, b) : ptx::mma_bfloat(c, a, b);
  }
};

// Aligned so that it moves in as few accesses as can be.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Array {
  T at[N];
};

constexpr int stage_vectors(int x_rows) { return kWRows * kStepChunks + x_rows * kXRowVectors; }
constexpr int stages_for(int x_rows) {
  return std::min<int>(4, kSharedForTwo / (16 * stage_vectors(x_rows)));
}

template <class T, int kXRows, class RowScales>
__global__ void __launch_bounds__(kThreads, int4_resident(kXRows))
    gemm_int4_kernel(const __grid_constant__ Operands op) {
  using Codes = Nibbles<T>;
  constexpr int kGroups = kXRows / 8, kSpans = RowScales::kSpans, kSpanChunks = kStepChunks / kSpans;
  constexpr int kStageBytes = 16 * stage_vectors(kXRows), kStages = stages_for(kXRows),
                kXStart = stage_vectors(0);
  const int lane = threadIdx.x % kWarpSize;
  const TileOrigin tile(op, {kXRows, kWRows});
  if (tile.x_rows == 0) return;
  const uint32_t begin = first_chunk(op);
  int left = pinned(end_chunk(op) - begin);  // In chunks.
  // Addresses as numbers, and pitches in bytes, leave the loop with next to no arithmetic for them.
  const uint32_t ring = ptx::shared_address(shared_memory<uint4>());
  constexpr uint32_t kBandBytes = 16 * kThreads;  // Of 32 rows of w, or 8 of x.

  // Odd rows of x swap the halves of each 128 bytes, so the 8 lanes that read together cover all banks.
  const auto x_place = [](uint32_t row, uint32_t vector) {
    return 16 * (kXStart + row * kXRowVectors + (vector ^ row % 2 * 4));
  };

  // A thread copies the same vector of four rows of w, and of one row in each group of x.
  const int w_row = threadIdx.x / kStepChunks, w_vector = threadIdx.x % kStepChunks;
  const int x_row = threadIdx.x / kXRowVectors, x_vector = threadIdx.x % kXRowVectors;
  const uint4* w_sources[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    w_sources[i] = reinterpret_cast<const uint4*>(tile.w_data(op, w_row + 32 * i)) + begin + w_vector;
  const uint4* x_source = reinterpret_cast<const uint4*>(tile.x_data(op, x_row)) + 4 * begin + x_vector;
  const uint32_t x_band = op.x.pitch / 2;  // In vectors.
  const int x_rows_left = pinned(tile.x_rows - x_row);
  int w_left = pinned(left - w_vector), x_left = pinned(x_rows_left > 0 ? left - x_vector / 4 : 0);
  const uint32_t w_copy = pinned(16 * swizzled(w_row, w_vector)), x_copy = pinned(x_place(x_row, x_vector));
  // For the step that begins `ahead` chunks from here. Past the end, both operands are zero.
  const auto start_copies = [&](int ahead, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::copy_async(stage + w_copy + i * kBandBytes, w_sources[i] + ahead, ahead < w_left);
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      ptx::copy_async(stage + x_copy + i * kBandBytes, x_source + i * x_band + 4 * ahead,
                      ahead < x_left && (i == 0 || 8 * i < x_rows_left));
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) start_copies(i * kStepChunks, ring + i * kStageBytes);

  // The lanes of a quad hold sums of the same four rows of w, and each reads the scales of one.
  RowScales row_scales(op, tile, threadIdx.x - lane + lane / 4 + lane % 4 * 8);
  if (left > 0) row_scales.fetch(0);
  // They exchange them through their warp's rows of w in the stage that it has just finished. No other warp
  // reads those, and its last mma has waited for its own reads.
  constexpr int kPairs = RowTerms<kSpans>::kPairs;
  using SpanScales = Array<float, kSpans>;
  using SpanOffsets = Array<uint32_t, kPairs>;
  const uint32_t warp_rows = 16 * swizzled(threadIdx.x - lane, 0);
  const auto place = [&](int owner, bool of_offsets) {
    return pinned(warp_rows + (of_offsets ? kWarpSize * sizeof(SpanScales) + owner * sizeof(SpanOffsets)
                                          : owner * sizeof(SpanScales)));
  };
  const uint32_t own_scales = place(lane, false), own_offsets = place(lane, true);
  const uint32_t quad_scales = place(lane & ~3, false), quad_offsets = place(lane & ~3, true);

  // Where in a stage the lane reads each chunk.
  uint32_t w_places[kStepChunks], x_places[kStepChunks];
#pragma unroll
  for (int j = 0; j < kStepChunks; ++j) {
    w_places[j] = pinned(16 * swizzled(threadIdx.x, j));
    x_places[j] = j < 2 ? pinned(x_place(lane / 4, 4 * j + lane % 4)) : x_places[j - 2] + 128;
  }
  const Codes codes;

  float sums[2][kGroups][4] = {};
  // Multiplies the step in `stage`, and starts to fill the last one's stage.
  const auto step = [&](int ahead, uint32_t stage, uint32_t last_stage) {
    const RowTerms<kSpans> terms = row_scales.terms();
    SpanScales row;
    SpanOffsets row_offsets;
#pragma unroll
    for (int i = 0; i < kSpans; ++i) row.at[i] = terms.scales[i] * (1 / Codes::kUnit);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) row_offsets.at[i] = codes.offsets(terms.zero_points[i]);
    ptx::shared_at<SpanScales>(last_stage + own_scales) = row;
    ptx::shared_at<SpanOffsets>(last_stage + own_offsets) = row_offsets;
    if (ahead + kStepChunks < left) row_scales.fetch(ahead + kStepChunks);
    __syncwarp();
    const auto scales = ptx::shared_at<Array<SpanScales, 4>>(last_stage + quad_scales);
    const auto offsets = ptx::shared_at<Array<SpanOffsets, 4>>(last_stage + quad_offsets);

    // A thread pairs the values of x that it copied as the codes are paired, once for all four warps.
    ptx::wait_copies<kStages - 2>();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint4& values = ptx::shared_at<uint4>(stage + x_copy + group * kBandBytes);
      const uint4 v = values;
      values = {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632), __byte_perm(v.y, v.w, 0x5410),
                __byte_perm(v.y, v.w, 0x7632)};
    }
    __syncthreads();  // This step is ready, and the last one's stage is free.
    start_copies(ahead + (kStages - 1) * kStepChunks, last_stage);

#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      // Besides saving work at the end, the branch keeps ptxas from running so far ahead that it spills.
      if (kXRows == 64 && span > 0 && ahead + span * kSpanChunks >= left) break;
      // For each chunk and each 16 rows of w, the `a` of two instructions.
      uint32_t a[kSpanChunks][2][2][4];
#pragma unroll
      for (int j = 0; j < kSpanChunks; ++j) {
        uint32_t words[4];
        ptx::load_matrices(words, stage + w_places[span * kSpanChunks + j]);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int r = i / 4, code = i % 4;
          a[j][r / 2][code / 2][code % 2 * 2 + r % 2] =
              codes.pair(words[r], code, ptx::half_twice(offsets.at[r].at[span % kPairs], span >= kPairs));
        }
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 6 && tile.x_rows <= 48) break;  // This too holds ptxas back.
        float fresh[2][4] = {};
#pragma unroll
        for (int j = 0; j < kSpanChunks; ++j) {
          const uint4 v =
              ptx::shared_at<uint4>(stage + x_places[span * kSpanChunks + j] + group * kBandBytes);
          const uint32_t b[2][2] = {{v.x, v.y}, {v.z, v.w}};
#pragma unroll
          for (int i = 0; i < 4; ++i) Codes::multiply(fresh[i % 2], a[j][i % 2][i / 2], b[i / 2]);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[i / 4][group][i % 4];
          sum = fmaf(fresh[i / 4][i % 4], scales.at[i / 2].at[span], sum);
        }
      }
    }
  };

  // With few rows every instruction counts, and a turn of the whole ring makes each address a constant.
  // Blocks of 32 that come one at a time are too rare to be worth the time that takes to compile.
  constexpr int kTurn = kXRows <= 16 && !std::is_same_v<RowScales, AnyScales<4>> ? kStages : 1;
  const auto stage_of = [&](uint32_t index) { return ring + index % kStages * kStageBytes; };
#pragma unroll 1
  for (uint32_t index = 0; left > 0; index = (index + kTurn) % kStages) {
#pragma unroll
    for (int i = 0; i < kTurn && (i == 0 || i * kStepChunks < left); ++i)
      step(i * kStepChunks, stage_of(index + i), stage_of(index + i + kStages - 1));
    constexpr int kChunks = kTurn * kStepChunks;
#pragma unroll
    for (const uint4*& source : w_sources) source += kChunks;
    x_source += 4 * kChunks;
    row_scales.advance(kChunks);
    left -= kChunks, w_left -= kChunks, x_left -= kChunks;
  }

  ptx::wait_copies<0>();  // Zeros are still on their way.
  __syncthreads();        // The ring is free.
  store_warp_tile(op, sums, TileOrigin(op, {kXRows, kWRows}), 0, threadIdx.x - lane);
}

template <class T, int kXRows, class RowScales>
void launch_kernel(const Operands& op, const Device& device) {
  constexpr size_t kShared = 16 * stages_for(kXRows) * stage_vectors(kXRows);
  static_assert(stages_for(kXRows) >= 2 && kShared >= kThreads / kWarpSize * kStashWords * 4);
  launch("gemm_int4", gemm_int4_kernel<T, kXRows, RowScales>, block_for_each_tile(op, kThreads, kShared),
         device, op);
}

template <class T, int kIndex = 0>
void launch_tile(const Operands& op, const Device& device) {
  constexpr int kXRows = kInt4Tiles[kIndex].x_rows;
  if constexpr (kIndex + 1 < std::size(kInt4Tiles)) {
    if (op.plan.tile.x_rows != kXRows) return launch_tile<T, kIndex + 1>(op, device);
  }
  const Quantized& w = op.problem.w;
  if (!is_blocked(w.layout) || w.layout.block_cols >= 128)
    return launch_kernel<T, kXRows, AnyScales<1>>(op, device);
  // With more rows than these, a reader would save too little to be worth compiling.
  if constexpr (kXRows <= 16) {
    if (w.layout.block_cols == 64) return launch_kernel<T, kXRows, AnyScales<2>>(op, device);
    if (has_scale_vectors(w)) {
      if (w.layout.scale == kFp16Scale) return launch_kernel<T, kXRows, ScaleVectors<__half>>(op, device);
      if (w.layout.scale.bytes() == 2)
        return launch_kernel<T, kXRows, ScaleVectors<__nv_bfloat16>>(op, device);
      if constexpr (kXRows == 8) return launch_kernel<T, kXRows, ScaleVectors<float>>(op, device);
    }
  }
  launch_kernel<T, kXRows, AnyScales<4>>(op, device);
}

}  // namespace

void run_gemm_int4(const Operands& op, const Device& device) {
  const bool half = op.plan.x == PackAs::none && op.problem.x_dense.dtype == DType::float16;
  half ? launch_tile<__half>(op, device) : launch_tile<__nv_bfloat16>(op, device);
}

}  // namespace qk::cuda
