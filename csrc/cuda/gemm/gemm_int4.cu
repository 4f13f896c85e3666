// The product of bf16 or fp16 x and 4-bit integers, for any number of rows.
//
// A block owns 128 rows of w and 8 to 64 rows of x, and a warp 32 of those rows of w. cp.async fills a ring
// of stages, each 128 columns of both. ldmatrix gives a lane one word, eight codes, of each chunk of 32, and
// bit operations turn the word into eight exact values of `code - zero point`. The tensor cores add up a span
// of columns that share a scale, and the scale multiplies that sum in fp32. So no weight is ever rounded.
#include <algorithm>
#include <iterator>

#include "cuda/gemm/epilogue.cuh"

namespace qk::cuda {
namespace {

constexpr int kWRows = kInt4Tiles[0].w_rows, kThreads = kWRows;
constexpr int kStepChunks = 4, kXRowVectors = 4 * kStepChunks;

// The value, out of ptxas's sight. It would compute a cheap one again in every turn of a loop, to save a
// register that is not needed. The whole warp must call it.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  return __shfl_sync(kFullWarp, value, threadIdx.x % kWarpSize);
}

// A nibble with its sign bit flipped is code + 8. Alone in the low byte of a 16-bit float, it is that many
// times the least subnormal, or 16 times as many from the upper nibble. One fused multiply-add by a power of
// two then gives (code - zero point) * kUnit, which is exact for any int8 zero point.
template <class T>
struct Nibbles {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr float kUnit = kHalf ? 0x1p-9f : 0x1p-6f;
  static constexpr uint32_t kLower = kHalf ? 0x78007800 : 0x7F007F00;  // 2^15 or 2^127, twice.
  static constexpr uint32_t kUpper = kHalf ? 0x68006800 : 0x7D007D00;  // A sixteenth of that.

  static __device__ __forceinline__ uint32_t offset(int zero_point) {
    const float value = fmaf(static_cast<float>(zero_point), -kUnit, -8 * kUnit);
    return pack_pair<T>(value, value);
  }

  const uint32_t signs[2] = {pinned(0x00080008), pinned(0x00800080)};

  // Codes i and i + 4 of a word.
  __device__ __forceinline__ uint32_t pair(uint32_t word, int i, uint32_t offset) const {
    const uint32_t bits = ptx::mask_and_flip(word >> i / 2 * 8, 0x000F000F << i % 2 * 4, signs[i % 2]);
    const uint32_t factor = i % 2 == 0 ? kLower : kUpper;
    return kHalf ? ptx::fma_half2(bits, factor, offset) : ptx::fma_bfloat2(bits, factor, offset);
  }

  static __device__ __forceinline__ void multiply(float (&c)[4], const uint32_t (&a)[4],
                                                  const uint32_t (&b)[2]) {
    kHalf ? ptx::mma_half(c, a, b) : ptx::mma_bfloat(c, a, b);
  }
};

// The scales and zero points of the thread's own row of the tile.
class RowScales {
 public:
  struct Stored {
    uint32_t scale;
    int zero_point;
  };

  __device__ __forceinline__ RowScales(const Operands& op, const TileOrigin& tile) {
    const Quantized w = op.problem.w.matrix(tile.matrix);
    const int64_t first = op.w.blocks.at(min_of(tile.w_row + threadIdx.x, op.w.rows - 1), 0);
    bytes_ = w.layout.scale.bytes();
    scales_ = static_cast<const uint8_t*>(w.scale) + first * bytes_;
    has_zero_points_ = w.layout.has_zero_point;
    zero_points_ = w.layout.has_zero_point ? w.zero_point + first : nullptr;
    shift_ = is_blocked(w.layout) ? __ffs(static_cast<int>(w.layout.block_cols / 32)) - 1 : 31;
    last_ = pinned(w.layout.col_blocks - 1);
    padding_ = pinned(32 - 8 * bytes_);
    is_half_ = !has_fp32_exponent(w.layout.scale.code);
  }

  // Past the end of the row, where x is zero, it repeats the last block.
  __device__ __forceinline__ Stored fetch(uint32_t chunk) const {
    const uint32_t block = min_of(chunk >> shift_, last_);
    const uint8_t* scale = scales_ + uint64_t{block} * bytes_;
    return {bytes_ == 4 ? __ldg(reinterpret_cast<const uint32_t*>(scale))
                        : __ldg(reinterpret_cast<const uint16_t*>(scale)),
            has_zero_points_ ? __ldg(zero_points_ + block) : 0};
  }

  // suits_int4() has seen that the type is fp16, or the upper bits of an fp32.
  __device__ __forceinline__ float value(uint32_t stored) const {
    return is_half_ ? __half2float(__ushort_as_half(stored)) : bit_cast<float>(stored << padding_);
  }

 private:
  const uint8_t* scales_;
  const int8_t* zero_points_;
  uint32_t bytes_, padding_, shift_, last_;
  bool is_half_, has_zero_points_;
};

constexpr int stage_vectors(int x_rows) { return kWRows * kStepChunks + x_rows * kXRowVectors; }
constexpr int stages_for(int x_rows) {
  return std::min<int>(4, kSharedForTwo / (16 * stage_vectors(x_rows)));
}

// A span is kSpanChunks chunks.
template <class T, int kXRows, int kSpanChunks>
__global__ void __launch_bounds__(kThreads, int4_resident(kXRows))
    gemm_int4_kernel(const __grid_constant__ Operands op) {
  using Codes = Nibbles<T>;
  constexpr int kGroups = kXRows / 8, kSpans = kStepChunks / kSpanChunks;
  constexpr int kStageBytes = 16 * stage_vectors(kXRows), kStages = stages_for(kXRows),
                kXStart = stage_vectors(0);
  const int lane = threadIdx.x % kWarpSize;
  const TileOrigin tile(op, {kXRows, kWRows});
  if (tile.x_rows == 0) return;
  const uint32_t begin = first_chunk(op), end = pinned(end_chunk(op));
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
  for (int i = 0; i < 4; ++i) w_sources[i] = reinterpret_cast<const uint4*>(tile.w_data(op, w_row + 32 * i));
  const auto* x_source = reinterpret_cast<const uint4*>(tile.x_data(op, x_row));
  const uint32_t x_band = op.x.pitch / 2;  // In vectors.
  const int x_rows_left = tile.x_rows - x_row;
  const auto start_copies = [&](uint32_t first, uint32_t stage) {
    if (first < end) {
      // Past the end x is zero, so any codes will do.
      const uint32_t chunk = min_of(first + w_vector, end - 1), vector = 4 * first + x_vector;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::copy_async(stage + 16 * swizzled(w_row, w_vector) + i * kBandBytes, w_sources[i] + chunk, true);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const bool exists = vector < 4 * end && 8 * i < x_rows_left;
        ptx::copy_async(stage + x_place(x_row, x_vector) + i * kBandBytes,
                        x_source + (exists ? vector + i * x_band : 0), exists);
      }
    }
    ptx::commit_copies();  // Empty groups too, so that the count of pending ones means the same to the end.
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) start_copies(begin + i * kStepChunks, ring + i * kStageBytes);

  // A thread fetches those of its own row a step ahead, and shuffles hand them out.
  const RowScales row_scales(op, tile);
  RowScales::Stored next[kSpans];
  const auto fetch_scales = [&](uint32_t first) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) next[span] = row_scales.fetch(first + span * kSpanChunks);
  };
  if (begin < end) fetch_scales(begin);

  // Where in a stage the lane reads each chunk.
  uint32_t w_places[kStepChunks], x_places[kStepChunks];
#pragma unroll
  for (int j = 0; j < kStepChunks; ++j) {
    w_places[j] = pinned(16 * swizzled(threadIdx.x, j));
    x_places[j] = pinned(x_place(lane / 4, 4 * j + lane % 4));
  }
  const Codes codes;

  float sums[2][kGroups][4] = {};
  // Multiplies the step in `stage`, and starts to fill the last one's stage.
  const auto step = [&](uint32_t first, uint32_t stage, uint32_t last_stage) {
    float own_scales[kSpans];
    uint32_t own_offsets[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      own_scales[span] = row_scales.value(next[span].scale) * (1 / Codes::kUnit);
      own_offsets[span] = Codes::offset(next[span].zero_point);
    }
    fetch_scales(first + kStepChunks);
    ptx::wait_copies<kStages - 2>();
    __syncthreads();  // This step has arrived, and the last one's stage is free.
    start_copies(first + (kStages - 1) * kStepChunks, last_stage);

    // With 64 rows and this loop unrolled, ptxas would run so far ahead that it spills.
    constexpr bool kRolled = kXRows == 64 && kSpans > 1;
    [[maybe_unused]] constexpr int kUnrolled = kRolled ? 1 : kSpans;
#pragma unroll kUnrolled
    for (int span = 0; span < kSpans; ++span) {
      float scales[4];
      uint32_t offsets[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        scales[r] = __shfl_sync(kFullWarp, own_scales[0], lane / 4 + 8 * r);
        offsets[r] = __shfl_sync(kFullWarp, own_offsets[0], lane / 4 + 8 * r);
      }
#pragma unroll
      for (int i = 1; i < kSpans; ++i) own_scales[i - 1] = own_scales[i], own_offsets[i - 1] = own_offsets[i];
      // For each chunk and each 16 rows of w, the `a` of two instructions.
      uint32_t a[kSpanChunks][2][2][4];
#pragma unroll
      for (int j = 0; j < kSpanChunks; ++j) {
        uint32_t words[4];
        ptx::load_matrices(words,
                           stage + (kRolled ? w_places[0] ^ 16 * span : w_places[span * kSpanChunks + j]));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int r = i / 4, code = i % 4;
          a[j][r / 2][code / 2][code % 2 * 2 + r % 2] = codes.pair(words[r], code, offsets[r]);
        }
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 6 && tile.x_rows <= 48) break;  // This too holds ptxas back.
        float fresh[2][4] = {};
#pragma unroll
        for (int j = 0; j < kSpanChunks; ++j) {
          // The lane's eight values of x, paired as the codes are.
          const uint32_t place = kRolled ? x_places[0] ^ 64 * span : x_places[span * kSpanChunks + j];
          const uint4 v = ptx::load_shared_vector(stage + place + group * kBandBytes);
          const uint32_t b[2][2] = {{__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632)},
                                    {__byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)}};
#pragma unroll
          for (int i = 0; i < 4; ++i) Codes::multiply(fresh[i % 2], a[j][i % 2][i / 2], b[i / 2]);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[i / 4][group][i % 4];
          sum = fmaf(fresh[i / 4][i % 4], scales[i / 2], sum);
        }
      }
    }
  };

  // With the fewest rows every instruction counts, and a turn of the whole ring makes each address a
  // constant.
  constexpr int kTurn = kXRows == 8 && kSpans == 1 ? kStages : 1;
  const auto stage_of = [&](uint32_t index) { return ring + index % kStages * kStageBytes; };
#pragma unroll 1
  for (uint32_t first = begin, index = 0; first < end; index = (index + kTurn) % kStages) {
#pragma unroll
    for (int i = 0; i < kTurn && first < end; ++i, first += kStepChunks)
      step(first, stage_of(index + i), stage_of(index + i + kStages - 1));
  }

  __syncthreads();  // The ring is free.
  store_warp_tile(op, sums, TileOrigin(op, {kXRows, kWRows}), 0, threadIdx.x - lane);
}

template <class T, int kSpanChunks, int kIndex = 0>
void launch_tile(const Operands& op, const Device& device) {
  constexpr int kXRows = kInt4Tiles[kIndex].x_rows;
  if constexpr (kIndex + 1 < std::size(kInt4Tiles)) {
    if (op.plan.tile.x_rows != kXRows) return launch_tile<T, kSpanChunks, kIndex + 1>(op, device);
  }
  constexpr size_t kShared = 16 * stages_for(kXRows) * stage_vectors(kXRows);
  static_assert(stages_for(kXRows) >= 2 && kShared >= kThreads / kWarpSize * kStashWords * 4);
  launch("gemm_int4", gemm_int4_kernel<T, kXRows, kSpanChunks>, block_for_each_tile(op, kThreads, kShared),
         device, op);
}

template <class T>
void launch_span(const Operands& op, const Device& device) {
  const Layout& w = op.problem.w.layout;
  !is_blocked(w) || w.block_cols % (32 * kStepChunks) == 0 ? launch_tile<T, kStepChunks>(op, device)
                                                           : launch_tile<T, 1>(op, device);
}

}  // namespace

void run_gemm_int4(const Operands& op, const Device& device) {
  const bool half = op.plan.x == PackAs::none && op.problem.x_dense.dtype == DType::float16;
  half ? launch_span<__half>(op, device) : launch_span<__nv_bfloat16>(op, device);
}

}  // namespace qk::cuda
