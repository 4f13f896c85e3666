// The Hadamard rotation on its own, and ahead of a cast whose kernel cannot rotate.
#include "cuda/cast/chunk.cuh"
#include "cuda/cast/kernels.h"

namespace qk::cuda {
namespace {

// A thread takes a chunk. Lanes past the end hold zeros, in runs of their own.
template <class T>
__global__ void __launch_bounds__(kCastThreads)
    hadamard_chunks(const __grid_constant__ Hadamard problem, int64_t chunks) {
  const int64_t chunk = thread_in_grid();
  ChunkFloats<T> values = unpack_chunk<T>(chunk < chunks ? load_chunk(problem.x.data, chunk) : RawChunk{});
  rotate(values, chunk, problem.size);
  if (chunk < chunks) store_chunk(problem.out, chunk, pack_chunk<T>(values));
}

// A thread takes an element, and butterflies go through shared memory. `smooth` may be null.
__global__ void __launch_bounds__(kCastThreads)
    hadamard_general(const __grid_constant__ Hadamard problem, const float* smooth, Divider cols,
                     DType out_dtype) {
  static_assert(kCastThreads % kLargestRotation == 0);
  const int64_t index = thread_in_grid();
  float value = index < problem.count ? load_float(problem.x, index) : 0.0f;
  if (smooth != nullptr) value /= smooth[cols.remainder(index)];
  float* values = shared_memory<float>();
  for (int stride = 1; stride < problem.size; stride *= 2) {
    values[threadIdx.x] = value;
    __syncthreads();  // Every value is written.
    const float other = values[threadIdx.x ^ stride];
    value = threadIdx.x & stride ? other - value : value + other;
    __syncthreads();  // Every value is read.
  }
  if (index < problem.count)
    store_float(problem.out, out_dtype, index, value * rotation_factor(problem.size));
}

void launch_general(const Hadamard& problem, const float* smooth, int64_t cols, DType out_dtype,
                    const Device& device) {
  launch("hadamard_general", hadamard_general,
         {ceil_div(problem.count, kCastThreads), kCastThreads, kCastThreads * sizeof(float)}, device, problem,
         smooth, Divider(cols), out_dtype);
}

}  // namespace

void launch_transform(const Cast& cast, float* out, const Device& device) {
  const Layout& layout = cast.layout;
  launch_general({cast.x, layout.rows * layout.cols, cast.rotate, out}, cast.smooth, layout.cols,
                 DType::float32, device);
}

int64_t scratch_bytes(const Hadamard&, const Device&) { return 0; }

void run(const Hadamard& problem, const Device& device, void*) {
  if (!rotates_by_chunks(problem)) return launch_general(problem, nullptr, 1, problem.x.dtype, device);
  with_float_type(problem.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t chunks = problem.count / kChunkSize<T>;
    launch("hadamard_chunks", hadamard_chunks<T>, {ceil_div(chunks, kCastThreads), kCastThreads}, device,
           problem, chunks);
  });
}

}  // namespace qk::cuda
