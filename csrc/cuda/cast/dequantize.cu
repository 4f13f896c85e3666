// out = decode(code) * multiplier, saturated to the output's range.
//
// A table in shared memory decodes, so every element type costs one load and the kernels are the same for
// all. Stores are most of the traffic: each thread writes 16-byte vectors that its warp makes contiguous.
#include "cuda/cast/codec.cuh"
#include "cuda/common/divider.h"

namespace qk::cuda {
namespace {

constexpr int kCodes = 256;
constexpr int kTurns = 4;  // Vectors, or single elements, for each thread.
static_assert(kCodes == kCastThreads);

// The whole block must call it.
__device__ __forceinline__ const float* stage_table(const Element& e) {
  float* table = shared_memory<float>();
  const int32_t code = threadIdx.x;
  table[code] = e.kind == ElementKind::codebook  ? kNf4.value[code % 16]
                : e.kind == ElementKind::integer ? decode_integer<float>(code, e)
                                                 : decode_float<float>(code, e);
  __syncthreads();
  return table;
}

__device__ __forceinline__ int64_t index_of(int turn) {
  return (int64_t{blockIdx.x} * kTurns + turn) * kCastThreads + threadIdx.x;
}

__device__ __forceinline__ float global_scale_of(const Quantized& q) {
  return q.layout.scale.is_two_level() ? *q.global_scale : 1.0f;
}

// The `index`th run of kBytes bytes, in the widest accesses that its size keeps aligned.
template <int kBytes>
__device__ __forceinline__ uint64_t load_codes(const uint8_t* data, int64_t index) {
  using Unit = std::conditional_t<
      kBytes == 8, uint64_t,
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes % 2 == 0, uint16_t, uint8_t>>>;
  const Unit* units = reinterpret_cast<const Unit*>(data + index * kBytes);
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kBytes / int{sizeof(Unit)}; ++i) codes |= uint64_t{units[i]} << 8 * sizeof(Unit) * i;
  return codes;
}

template <class T, int kBits>
__global__ void __launch_bounds__(kCastThreads)
    dequantize_vectors(const __grid_constant__ Quantized q, const __grid_constant__ BlockFinder finder,
                       int64_t vectors, uint4* out) {
  constexpr int kSize = kVectorSize<T>;
  uint64_t codes[kTurns];
  int32_t stored[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64_t vector = min_of(index_of(turn), vectors - 1);
    codes[turn] = load_codes<kSize * kBits / 8>(q.data, vector);
    stored[turn] = load_scale(q.scale, q.layout.scale, finder.at(vector * kSize));
  }
  const float global = global_scale_of(q);
  const float* table = stage_table(q.layout.element);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float scale = multiplier<float>(stored[turn], q.layout, global);
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = scaled_value(table[codes[turn] >> i * kBits & ((1 << kBits) - 1)], scale, kDTypeOf<T>);
    }
    if (index_of(turn) < vectors) out[index_of(turn)] = pack_vector<T>(values);
  }
}

__global__ void __launch_bounds__(kCastThreads)
    dequantize_general(const __grid_constant__ Dequantize problem,
                       const __grid_constant__ BlockFinder finder) {
  const Quantized& q = problem.q;
  const Layout& layout = q.layout;
  const float global = global_scale_of(q);
  const float* table = stage_table(layout.element);
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64_t index = index_of(turn), row = finder.cols().quotient(index);
    if (row >= layout.rows) return;
    const int64_t col = index - row * layout.cols, bit = col * layout.element.bits;
    const uint8_t* bytes = q.data + row * layout.row_bytes + (bit >> 3);
    const int shift = bit & 7;
    // The table ignores the bits above a code, as the codecs do.
    const int window = bytes[0] | (shift + layout.element.bits > 8 ? bytes[1] << 8 : 0);
    const float scale =
        multiplier<float>(load_scale(q.scale, layout.scale, finder.at(row, col)), layout, global);
    const float value = scaled_value(table[(window >> shift) % kCodes], scale, problem.out_dtype);
    store_float(problem.out, problem.out_dtype, index, value);
  }
}

LaunchShape shape_for(int64_t count) {
  return {ceil_div(count, kTurns * kCastThreads), kCastThreads, kCodes * sizeof(float)};
}

}  // namespace

int64_t scratch_bytes(const Dequantize&, const Device&) { return 0; }

void run(const Dequantize& problem, const Device& device, void*) {
  const Layout& layout = problem.q.layout;
  const BlockFinder finder(layout);
  const int64_t count = layout.rows * layout.cols;
  if (!dequantizes_by_vectors(problem)) {
    return launch("dequantize_general", dequantize_general, shape_for(count), device, problem, finder);
  }
  with_float_type(problem.out_dtype, [&](auto type) {
    using T = decltype(type);
    const int bits = layout.element.bits;
    const auto kernel = bits == 8   ? dequantize_vectors<T, 8>
                        : bits == 4 ? dequantize_vectors<T, 4>
                                    : dequantize_vectors<T, 6>;
    const int64_t vectors = count / kVectorSize<T>;
    launch("dequantize_vectors", kernel, shape_for(vectors), device, problem.q, finder, vectors,
           static_cast<uint4*>(problem.out));
  });
}

}  // namespace qk::cuda
