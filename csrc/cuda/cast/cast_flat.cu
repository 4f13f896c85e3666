// A cast that reads x once, as one flat array of chunks: for blocks that fit a warp (MX, NVFP4, groups of 32
// to 128), and for one scale over the tensor.
//
// The grid is resident. Thread t of T takes chunks t, t + T, t + 2T..., and always has the next two on their
// way from memory while it works on one. Neighbouring lanes find their block's maximum by shuffles.
#include "cuda/cast/chunk.cuh"
#include "cuda/cast/fixed_format.cuh"
#include "cuda/cast/kernels.h"

namespace qk::cuda {
namespace {

// Those of qkernels.FORMATS that come here, and the 4-bit float that is most often rotated.
using Formats = FormatList<
    FixedFormat<element_row("int8"), scale_row("fp32")>, FixedFormat<element_row("e4m3"), scale_row("fp32")>,
    FixedFormat<element_row("int4"), scale_row("fp32")>, FixedFormat<element_row("nf4"), scale_row("fp32")>,
    FixedFormat<element_row("int8"), scale_row("e8m0")>, FixedFormat<element_row("e4m3"), scale_row("e8m0")>,
    FixedFormat<element_row("e5m2"), scale_row("e8m0")>, FixedFormat<element_row("e3m2"), scale_row("e8m0")>,
    FixedFormat<element_row("e2m3"), scale_row("e8m0")>, FixedFormat<element_row("e2m1"), scale_row("e8m0")>,
    FixedFormat<element_row("e2m1"), scale_row("e4m3")>, FixedFormat<element_row("int8"), scale_row("fp16")>,
    FixedFormat<element_row("int4"), scale_row("fp16")>,
    FixedFormat<element_row("int4"), scale_row("fp16"), Transform::none, true>,
    FixedFormat<element_row("e2m1"), scale_row("e8m0"), Transform::smooth_and_rotate>>;

struct Flat {
  int64_t chunks;
  Divider row_chunks;
  Interleave interleave;
  Scope scope;
  int lanes, lanes_log2;
  int32_t* maxima;
  int maxima_before;
  bool check_after;
};

template <class T, class Format>
__global__ void __launch_bounds__(kCastThreads, kFlatBlocksPerSm)
    cast_flat(const __grid_constant__ Cast problem, const __grid_constant__ Flat flat) {
  const Cast& cast = Format::fix(problem);
  const int stride = gridDim.x * kCastThreads, lane = threadIdx.x % kWarpSize;
  const auto fetch = [&](int64_t chunk) {
    return chunk < flat.chunks ? load_chunk(cast.x.data, chunk, flat.interleave) : RawChunk{};
  };
  int64_t chunk = blockIdx.x * kCastThreads + threadIdx.x;
  RawChunk ahead[2] = {fetch(chunk), fetch(chunk + stride)};

  load_codebook(cast.layout.element);
  const Range tensor = gather_range(flat.maxima, flat.maxima_before, cast);
  const float global = make_global_scale(cast, tensor.above);
  Scale scale =
      flat.scope == Scope::tensor ? make_scale(cast, 0, tensor, global, is_first_thread()) : Scale(1.0f);
  int32_t seen = 0;
  // A warp leaves together, for the shuffles' sake. Lanes past the end hold zeros, in blocks of their own.
  while (chunk - lane < flat.chunks) {
    // Unrolled, not rotated: moving a register would wait for the load that is still to fill it.
#pragma unroll
    for (int turn = 0; turn < 2; ++turn, chunk += stride) {
      ChunkFloats<T> values = values_of<T>(ahead[turn], chunk, cast, flat.row_chunks);
      ahead[turn] = fetch(chunk + 2 * stride);
      const Magnitude own = magnitude_of(values, cast);
      const Range range = lanes_range(own.range, flat.lanes, cast);
      if (chunk >= flat.chunks) continue;
      if (flat.scope == Scope::lanes) {
        const bool leads = (lane & (flat.lanes - 1)) == 0;
        scale = make_scale(cast, chunk >> flat.lanes_log2, range, global, leads);
      }
      seen = max_of(seen, own.peak);
      emit<T>(values, own.peak, scale, chunk, cast, flat.interleave);
    }
  }
  if (flat.check_after) {
    seen = team_max(seen, kCastThreads);
    if (threadIdx.x == 0) flat.maxima[blockIdx.x] = seen;
  }
}

}  // namespace

void launch_flat_cast(const Cast& cast, const CastPlan& plan, int32_t* maxima, const Device& device) {
  Formats::dispatch(cast, [&](auto type, auto format) {
    using T = decltype(type);
    const int64_t row_chunks = cast.layout.cols / kChunkSize<T>;
    const Flat flat{cast.layout.rows * row_chunks,
                    Divider(row_chunks),
                    interleave_of(cast),
                    plan.scope,
                    plan.team,
                    __builtin_ctz(plan.team),
                    maxima,
                    plan.maxima_before,
                    plan.check_after};
    launch("cast_flat", cast_flat<T, decltype(format)>, {plan.blocks, kCastThreads, kCastSharedBytes}, device,
           cast, flat);
  });
}

}  // namespace qk::cuda
