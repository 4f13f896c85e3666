// The passes around a cast whose scale depends on the whole tensor.
//
// Each thread block leaves one maximum, or two with zero points, and each block of the next kernel reads them
// all. That needs neither atomics nor a launch to zero their target.
#include "cuda/cast/chunk.cuh"
#include "cuda/cast/kernels.h"

namespace qk::cuda {
namespace {

// It reads x backwards, so that the cast after it starts on what is still in the L2 cache.
template <class T>
__global__ void __launch_bounds__(kCastThreads, kFlatBlocksPerSm)
    tensor_maxima(const __grid_constant__ Cast cast, int64_t chunks, Divider row_chunks, int32_t* maxima) {
  constexpr int kInFlight = 4;
  const int stride = gridDim.x * kCastThreads, lane = threadIdx.x % kWarpSize;
  const int64_t in_run = max_of(cast.rotate / kChunkSize<T>, 1) - 1;
  Magnitude own{};
  // A warp leaves together, for the sake of a rotation's shuffles.
  for (int64_t last = chunks - 1 - thread_in_grid(); last + lane >= 0; last -= kInFlight * stride) {
    // Past the start, the first chunk or the first rotated run stands in: seeing it twice changes no maximum.
    const auto chunk = [&](int i) { return max_of(last - i * stride, (last - i * stride) & in_run); };
    RawChunk raw[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) raw[i] = load_chunk(cast.x.data, chunk(i));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      own = larger(own, magnitude_of(values_of<T>(raw[i], chunk(i), cast, row_chunks), cast));
    }
  }
  const Range range = team_range(own.range, kCastThreads, cast);
  if (threadIdx.x != 0) return;
  maxima[blockIdx.x] = range.above;
  if (cast.layout.has_zero_point) maxima[gridDim.x + blockIdx.x] = range.below;
}

__global__ void __launch_bounds__(kCastThreads)
    nan_check(const __grid_constant__ Cast cast, const int32_t* maxima, int count) {
  if (gather_maxima(maxima, count) <= kInfBits) return;
  if (is_first_thread()) store_scale(cast.out.scale, cast.layout.scale, 0, cast.layout.scale.code.nan_code);
  const int64_t bytes = cast.layout.rows * cast.layout.row_bytes;
  for (int64_t i = blockIdx.x * kCastThreads + threadIdx.x; i < bytes; i += gridDim.x * kCastThreads) {
    cast.out.data[i] = 0;
  }
}

}  // namespace

void launch_tensor_maxima(const Cast& cast, int32_t* maxima, int count, const Device& device) {
  with_float_type(cast.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t row_chunks = cast.layout.cols / kChunkSize<T>;
    launch("tensor_maxima", tensor_maxima<T>, {count, kCastThreads, kCastSharedBytes}, device, cast,
           cast.layout.rows * row_chunks, Divider(row_chunks), maxima);
  });
}

void launch_nan_check(const Cast& cast, const int32_t* maxima, int count, const Device& device) {
  const int blocks = min_of(count, info_of(device).multiprocessors);
  launch("nan_check", nan_check, {blocks, kCastThreads, kCastSharedBytes}, device, cast, maxima, count);
}

}  // namespace qk::cuda
