// out = (decode(code) - zero point) * multiplier, saturated to the output's range: of every row, or of those
// that an embedding's ids name. Dequantizing is an Embedding whose `ids` are null.
//
// A table in shared memory decodes, so every element type costs one load and the kernels are the same for
// all. Stores are most of the traffic: each thread writes 16-byte vectors that its warp makes contiguous.
#include "cuda/cast/cast_plan.h"
#include "cuda/common/divider.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/quantized.cuh"

namespace qk::cuda {
namespace {

constexpr int kTurns = 4;  // Vectors, or single elements, for each thread.

// The whole block must call it.
__device__ __forceinline__ const float* code_table(const Element& e) {
  fill_code_table(shared_memory<float>(), e);
  __syncthreads();
  return shared_memory<float>();
}

__device__ __forceinline__ int64_t index_of(int turn) {
  return (int64_t{blockIdx.x} * kTurns + turn) * kCastThreads + threadIdx.x;
}

// The row of q that goes to a row of the output, or -1 if there is none.
__device__ __forceinline__ int64_t source_row(const Embedding& problem, int64_t row) {
  if (problem.ids == nullptr) return row;
  const int64_t id = problem.id(row);
  return id >= 0 && id < problem.q.layout.rows ? id : -1;
}

// The `index`th run of kCount codes, in the widest accesses that its size keeps aligned.
template <int kBits, int kCount>
__device__ __forceinline__ uint64_t load_codes(const uint8_t* data, int64_t index) {
  constexpr int kBytes = kCount * kBits / 8;
  if constexpr (kCount * kBits % 8 != 0) {
    return load_codes<kBits, 2 * kCount>(data, index >> 1) >> (index & 1) * kCount * kBits;
  } else {
    using Unit = std::conditional_t<
        kBytes == 8, uint64_t,
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes % 2 == 0, uint16_t, uint8_t>>>;
    const Unit* units = reinterpret_cast<const Unit*>(data + index * kBytes);
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < kBytes / int{sizeof(Unit)}; ++i) codes |= uint64_t{units[i]} << 8 * sizeof(Unit) * i;
    return codes;
  }
}

// q has at least one row.
template <class T, int kBits>
__global__ void __launch_bounds__(kCastThreads)
    dequantize_vectors(const __grid_constant__ Embedding problem, const __grid_constant__ BlockFinder finder,
                       int64_t vectors) {
  constexpr int kSize = kVectorSize<T>;
  const Quantized& q = problem.q;
  uint64_t codes[kTurns];
  int32_t stored[kTurns], zero_points[kTurns] = {};
  uint32_t missing = 0;  // A bit for each turn whose id is no row. It reads row 0 instead.
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    int64_t vector = min_of(index_of(turn), vectors - 1);
    if (problem.ids != nullptr) {
      const int64_t row = finder.cols().quotient(vector * kSize), source = source_row(problem, row);
      missing |= uint32_t{source < 0} << turn;
      vector += (max_of(source, int64_t{0}) - row) * (q.layout.cols / kSize);
    }
    const int64_t block = finder.at(vector * kSize);
    codes[turn] = load_codes<kBits, kSize>(q.data, vector);
    stored[turn] = load_scale(q.scale, q.layout.scale, block);
    if (q.layout.has_zero_point) zero_points[turn] = q.zero_point[block];
  }
  const float global = tensor_scale(q);
  const float* table = code_table(q.layout.element);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float scale =
        missing >> turn & 1 ? nan_of<float>() : multiplier<float>(stored[turn], q.layout, global);
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float element = table[codes[turn] >> i * kBits & ((1 << kBits) - 1)];
      values[i] = scaled_value(element - zero_points[turn], scale, kDTypeOf<T>);
    }
    if (index_of(turn) < vectors) static_cast<uint4*>(problem.out)[index_of(turn)] = pack_vector<T>(values);
  }
}

__global__ void __launch_bounds__(kCastThreads)
    dequantize_general(const __grid_constant__ Embedding problem,
                       const __grid_constant__ BlockFinder finder) {
  const Quantized& q = problem.q;
  const Layout& layout = q.layout;
  const float global = tensor_scale(q);
  const float* table = code_table(layout.element);
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64_t index = index_of(turn), out_row = finder.cols().quotient(index);
    if (out_row >= problem.count) return;
    const int64_t row = source_row(problem, out_row), col = index - out_row * layout.cols;
    float value = nan_of<float>();
    if (row >= 0) {
      const int64_t block = finder.at(row, col);
      const int32_t code = code_at(q.data + row * layout.row_bytes, col, layout.element.bits);
      value = scaled_value(table[code % kTableCodes] - block_zero_point(q, block),
                           block_multiplier(q, block, global), problem.out_dtype);
    }
    store_float(problem.out, problem.out_dtype, index, value);
  }
}

LaunchShape shape_for(int64_t count) {
  return {ceil_div(count, kTurns * kCastThreads), kCastThreads, kTableCodes * sizeof(float)};
}

}  // namespace

int64_t scratch_bytes(const Dequantize&, const Device&) { return 0; }
int64_t scratch_bytes(const Embedding&, const Device&) { return 0; }

void run(const Dequantize& problem, const Device& device, void* scratch) {
  run(Embedding{problem.q, nullptr, false, problem.q.layout.rows, problem.out, problem.out_dtype}, device,
      scratch);
}

void run(const Embedding& problem, const Device& device, void*) {
  const Layout& layout = problem.q.layout;
  const BlockFinder finder(layout);
  const int64_t count = problem.count * layout.cols;
  if (!dequantizes_by_vectors(problem.q, problem.out, problem.out_dtype)) {
    return launch("dequantize_general", dequantize_general, shape_for(count), device, problem, finder);
  }
  with_float_type(problem.out_dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel =
        with_bits(layout.element.bits, [](auto bits) { return &dequantize_vectors<T, bits.value>; });
    const int64_t vectors = count / kVectorSize<T>;
    launch("dequantize_vectors", kernel, shape_for(vectors), device, problem, finder, vectors);
  });
}

}  // namespace qk::cuda
