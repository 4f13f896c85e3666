// TensorRT-LLM's activation kernels. compat/trtllm/problems.h has the arithmetic.
//
// A thread block takes a row at a time, in the pieces of row_function.cuh, and keeps it between finding its
// amax and encoding it: in shared memory if it is aligned and fits, else in scratch.
#include "compat/trtllm/cuda.h"

#include <algorithm>

#include "cuda/cast/row_function.cuh"
#include "cuda/common/vector_io.cuh"

namespace qk::cuda {
namespace {

using trtllm::RowCast;
using trtllm::TensorCast;

template <int N>
__device__ __forceinline__ uint64_t encode_each(const float* values, float multiplier) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) codes |= static_cast<uint64_t>(trtllm::encode(values[i], multiplier)) << 8 * i;
  return codes;
}

template <class T>
__global__ void __launch_bounds__(kVectorThreads) trtllm_tensor_cast(const __grid_constant__ TensorCast p) {
  constexpr int kSize = kVectorSize<T>;
  Vector<T> v = own_vector<T>(p.count);
  if (v.count == 0) return;
  v.load(p.x.data);
  using Word = std::conditional_t<kSize == 8, uint64_t, uint32_t>;
  store_bytes(p.data + v.first, static_cast<Word>(encode_each<kSize>(v.at, *p.scale)), v.count);
}

// `norm` is p's norm as row_function.cuh takes it.
template <class T, class Pieces>
__device__ __forceinline__ void quantize_row(const RowCast& p, const FusedCast& norm, int64_t row,
                                             const Pieces& pieces) {
  constexpr int kSize = Pieces::kSize;
  const float low = p.limits ? p.limits[0] : 0.0f, high = p.limits ? p.limits[1] : 0.0f;
  int32_t amax = 0;
  float sum = 0.0f;
  const auto take = [&](auto piece, auto values, const auto&...) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values.at[i] = rounded_to<T>(p.limits ? clamp(values.at[i], low, high) : values.at[i]);
      amax = max_of(amax, magnitude_bits(values.at[i]));
    }
    sum += sum_of(values);
    pieces.keep(piece, values);
  };
  p.has_norm ? normalize_row(norm, row, pieces, take) : read_row(pieces, row, p.x.data, nullptr, take);
  if (p.scale == nullptr) amax = team_max(amax, blockDim.x);
  if (p.row_sums != nullptr) sum = reduce_team(sum, blockDim.x, Sum{}, shared_memory<CastShared>()->sums);
  const float multiplier = trtllm::finish_row(p, row, amax, sum, threadIdx.x == 0);

  for (int64_t piece = threadIdx.x; piece < pieces.count; piece += blockDim.x) {
    const auto values = pieces.recall(piece);
    int8_t* codes = p.data + (row * pieces.count + piece) * kSize;
    if constexpr (kSize == 1) {
      *codes = static_cast<int8_t>(trtllm::encode(values.at[0], multiplier));
    } else {
#pragma unroll
      for (int i = 0; i < kSize; i += 8) {
        *reinterpret_cast<uint64_t*>(codes + i) = encode_each<8>(values.at + i, multiplier);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxFusedThreads, 2)
    trtllm_rows(const __grid_constant__ RowCast p, const __grid_constant__ FusedCast norm) {
  const int chunks = static_cast<int>(p.cols / kChunkSize<T>);
  const ChunkPieces<T> pieces{chunks, reinterpret_cast<uint4*>(shared_memory<CastShared>() + 1), 1, chunks};
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) quantize_row<T>(p, norm, row, pieces);
}

template <class T>
__global__ void __launch_bounds__(kMaxFusedThreads, 2)
    trtllm_rows_general(const __grid_constant__ RowCast p, const __grid_constant__ FusedCast norm,
                        float* kept) {
  const ElementPieces pieces{p.cols, kept + blockIdx.x * p.cols, kDTypeOf<T>};
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) quantize_row<T>(p, norm, row, pieces);
}

struct RowPlan {
  bool in_shared;
  LaunchShape shape;
};

RowPlan plan_rows(const RowCast& p, const DeviceInfo& gpu) {
  const int64_t chunk = kChunkBytes / size_of(p.x.dtype), shared_bytes = kCastSharedBytes + 4 * p.cols;
  int threads = kWarpSize;
  while (threads < kMaxFusedThreads && threads * 2 * chunk < p.cols) threads *= 2;  // Two chunks each.
  const bool aligned = p.cols % chunk == 0 && is_aligned(p.x.data, 16) && is_aligned(p.data, 16) &&
                       is_aligned(p.norm.weight.data, 16) && is_aligned(p.norm.bias.data, 16);
  if (aligned && shared_bytes <= gpu.max_shared_bytes) {
    return {true, {std::min<int64_t>(p.rows, 1 << 30), threads, static_cast<size_t>(shared_bytes)}};
  }
  // Each block has a row of scratch, so there are no more than can be resident.
  const int64_t resident = gpu.multiprocessors * std::min(32, 2048 / threads);
  return {false, {std::min(p.rows, resident), threads, kCastSharedBytes}};
}

}  // namespace

void run(const TensorCast& p, const Device& device, void*) {
  with_float_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    launch("trtllm_tensor_cast", trtllm_tensor_cast<T>, thread_for_each(ceil_div(p.count, kVectorSize<T>)),
           device, p);
  });
}

int64_t scratch_bytes(const RowCast& p, const Device& device) {
  const RowPlan plan = plan_rows(p, info_of(device));
  return plan.in_shared ? 0 : 4 * plan.shape.blocks * p.cols;
}

void run(const RowCast& p, const Device& device, void* scratch) {
  const RowPlan plan = plan_rows(p, info_of(device));
  FusedCast norm{p.norm, {}};
  norm.cast.x = p.x;
  norm.cast.layout.cols = p.cols;
  with_float_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (plan.in_shared) return launch("trtllm_rows", trtllm_rows<T>, plan.shape, device, p, norm);
    launch("trtllm_rows_general", trtllm_rows_general<T>, plan.shape, device, p, norm,
           static_cast<float*>(scratch));
  });
}

}  // namespace qk::cuda
