// A cast in which a team (see reduce.cuh) of 1 to 256 threads owns each block: for rows, tiles, and groups
// with a short tail.
//
// A block's chunks are numbered row by row, and member m of a team of n takes m, m + n, m + 2n... It loads
// four at once and keeps them in registers while the team agrees on the scale, so a block of up to 32 KB is
// read once. Of a larger one, all but the last batch is read again, newest first, while it is still in the
// cache.
#include "cuda/cast/chunk.cuh"
#include "cuda/cast/fixed_format.cuh"
#include "cuda/cast/kernels.h"

namespace qk::cuda {
namespace {

using Formats = FormatList<FixedFormat<element_row("int8"), scale_row("fp32")>,
                           FixedFormat<element_row("e4m3"), scale_row("fp32")>,
                           FixedFormat<element_row("int8"), scale_row("fp32"), Transform::smooth>,
                           FixedFormat<element_row("int8"), scale_row("fp32"), Transform::smooth_and_rotate>,
                           FixedFormat<element_row("e5m2"), scale_row("fp32")>>;

struct Teams {
  int size, size_log2;
  int batches;
  Divider row_chunks, block_width, col_blocks;  // The width is in chunks.
  Interleave interleave;
  const int32_t* maxima;
  int maxima_before;
};

// A team's block, cut short by the edges of the matrix.
class Tile {
 public:
  __device__ __forceinline__ Tile(int64_t block, const Layout& layout, const Teams& teams) : teams_(teams) {
    const int64_t width = teams.block_width.divisor(), row_chunks = teams.row_chunks.divisor();
    const int64_t row_block = teams.col_blocks.quotient(block);
    const int64_t top = row_block * layout.block_rows, left = (block - row_block * layout.col_blocks) * width;
    origin_ = top * row_chunks + left;
    height_ = static_cast<int>(clamp(layout.rows - top, int64_t{0}, layout.block_rows));
    width_ = static_cast<int>(min_of(width, row_chunks - left));
  }

  __device__ __forceinline__ bool exists() const { return height_ > 0; }

  // The matrix's number for this thread's `turn`th chunk, or -1 if that is outside.
  __device__ __forceinline__ int64_t chunk(int turn) const {
    const int index = (turn << teams_.size_log2) + (threadIdx.x & (teams_.size - 1));
    if (height_ == 1) return index < width_ ? origin_ + index : -1;
    const int row = static_cast<int>(teams_.block_width.quotient(index));
    const int col = index - row * static_cast<int>(teams_.block_width.divisor());
    return row < height_ && col < width_ ? origin_ + row * teams_.row_chunks.divisor() + col : -1;
  }

 private:
  const Teams& teams_;
  int64_t origin_;
  int height_, width_;
};

struct Batch {
  RawChunk held[kHeldChunks];

  __device__ __forceinline__ void load(const void* x, const Tile& tile, int batch, Interleave interleave) {
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const int64_t chunk = tile.chunk(batch * kHeldChunks + i);
      held[i] = chunk >= 0 ? load_chunk(x, chunk, interleave) : RawChunk{};
    }
  }

  // Moving the rest up lets a loop that is not unrolled work on registers.
  __device__ __forceinline__ void drop_first() {
#pragma unroll
    for (int i = 1; i < kHeldChunks; ++i) held[i - 1] = held[i];
  }
};

template <class T, class Format>
__global__ void __launch_bounds__(kCastThreads, Format::kTransform == Transform::none ? 3 : 2)
    cast_tiled(const __grid_constant__ Cast problem, const __grid_constant__ Teams teams) {
  const Cast& cast = Format::fix(problem);
  const int64_t block = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> teams.size_log2;
  const Tile tile(block, cast.layout, teams);
  load_codebook(cast.layout.element);
  const float global = make_global_scale(cast, gather_maxima(teams.maxima, teams.maxima_before));

  // Rotating takes shuffles, so a thread goes through it even for a chunk that is outside.
  const bool in_step = cast.rotate > 1;
  const auto values_at = [&](const RawChunk& raw, int64_t chunk) {
    return values_of<T>(raw, in_step ? max_of(chunk, int64_t{0}) : chunk, cast, teams.row_chunks);
  };

  Batch batch;
  Magnitude own{};
  int index = 0;
  do {
    batch.load(cast.x.data, tile, index, teams.interleave);
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      // Only transforms need the chunk's number, and only they could make something of the zeros outside.
      const int64_t chunk = cast.transforms() ? tile.chunk(index * kHeldChunks + i) : 0;
      if (chunk < 0 && !in_step) continue;
      const Magnitude next = magnitude_of(values_at(batch.held[i], chunk), cast);
      if (chunk >= 0) own = larger(own, next);
    }
  } while (++index < teams.batches);

  const Range range = team_range(own.range, teams.size, cast);
  if (!tile.exists() && !in_step) return;
  const bool leads = (threadIdx.x & (teams.size - 1)) == 0;
  const Scale scale = tile.exists() ? make_scale(cast, block, range, global, leads) : Scale(1.0f);

  while (--index >= 0) {
    if (index != teams.batches - 1) batch.load(cast.x.data, tile, index, teams.interleave);
#pragma unroll 1
    for (int i = 0; i < kHeldChunks; ++i, batch.drop_first()) {
      const int64_t chunk = tile.chunk(index * kHeldChunks + i);
      if (chunk < 0 && !in_step) continue;
      ChunkFloats<T> values = values_at(batch.held[0], chunk);
      if (chunk >= 0) emit<T>(values, own.peak, scale, chunk, cast, teams.interleave);
    }
  }
}

}  // namespace

void launch_tiled_cast(const Cast& cast, const CastPlan& plan, const int32_t* maxima, const Device& device) {
  Formats::dispatch(cast, [&](auto type, auto format) {
    using T = decltype(type);
    const Layout& layout = cast.layout;
    const int64_t width = layout.block_cols / kChunkSize<T>;
    const int batches = static_cast<int>(ceil_div(layout.block_rows * width, plan.team * kHeldChunks));
    const Teams teams{plan.team,
                      __builtin_ctz(plan.team),
                      batches,
                      Divider(layout.cols / kChunkSize<T>),
                      Divider(width),
                      Divider(layout.col_blocks),
                      interleave_of(cast),
                      maxima,
                      plan.maxima_before};
    launch("cast_tiled", cast_tiled<T, decltype(format)>, {plan.blocks, plan.threads, kCastSharedBytes},
           device, cast, teams);
  });
}

}  // namespace qk::cuda
