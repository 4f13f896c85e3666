// ModelOpt's extensions. compat/modelopt/problems.h has the arithmetic. Each thread takes one 16-byte vector
// of floats.
#include "compat/modelopt/cuda.h"

#include "cuda/common/divider.h"
#include "cuda/common/reduce.cuh"
#include "cuda/common/vector_io.cuh"

namespace qk::cuda {
namespace {

using namespace modelopt;

// Element i has entries[i / run % count].
struct Runs {
  const float* entries;
  Divider count, run;

  // Calls `use(i, prepare(entry))` for each element of a vector, and `prepare` once for each run that it
  // meets.
  template <int kSize, class Prepare, class Use>
  __device__ __forceinline__ void for_each(int64_t first, Prepare prepare, Use use) const {
    const int64_t runs_before = run.quotient(first);
    const int length = static_cast<int>(min_of<int64_t>(run.divisor(), kSize));
    int next = static_cast<int>(min_of<int64_t>((runs_before + 1) * run.divisor() - first, kSize));
    int64_t index = count.remainder(runs_before);
    auto prepared = prepare(entries[index]);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i == next) {
        next += length;
        index = index + 1 == count.divisor() ? 0 : index + 1;
        prepared = prepare(entries[index]);
      }
      use(i, prepared);
    }
  }
};

template <class T, bool kIsE4m3>
__global__ void __launch_bounds__(kVectorThreads)
    modelopt_fake_cast(const __grid_constant__ FakeCast p, const __grid_constant__ Runs amax) {
  Vector<T> v = own_vector<T>(p.count);
  if (v.count == 0) return;
  v.load(p.x.data);
  amax.for_each<kVectorSize<T>>(
      v.first, [&](float entry) { return kIsE4m3 ? e4m3_factors(entry, p) : integer_factors(entry, p); },
      [&](int i, const Factors<float>& f) {
        v.at[i] = kIsE4m3 ? fake_e4m3(v.at[i], f, p) : fake_integer(v.at[i], f, p);
      });
  v.store(p.out);
}

// Threads look up different entries, which constant memory would serve one at a time.
__device__ __forceinline__ const Codebook& staged(const Codebook& book) {
  Codebook& shared = *shared_memory<Codebook>();
  if (threadIdx.x < 16) {
    shared.value[threadIdx.x] = rounded_to<__nv_bfloat16>(book.value[threadIdx.x]);
    shared.upper[threadIdx.x] = book.upper[threadIdx.x];
  }
  __syncthreads();
  return shared;
}

// The even element of a pair is the high nibble.
__device__ __forceinline__ int nibble_shift(int i) { return 4 * (i ^ 1); }

template <class T>
__global__ void __launch_bounds__(kVectorThreads)
    modelopt_pack(const __grid_constant__ Pack p, const __grid_constant__ Runs scales,
                  const __grid_constant__ Codebook book) {
  Vector<T> v = own_vector<T>(p.count);
  v.load(p.x.data);
  const Codebook& nf4 = staged(book);
  if (v.count == 0) return;
  const auto narrow = [](float value) { return rounded_to<T>(value); };
  const auto upper = [&](int32_t index) { return nf4.upper[index]; };
  uint32_t word = 0;
  scales.for_each<kVectorSize<T>>(
      v.first, [](float scale) { return scale; },
      [&](int i, float scale) {
        const uint32_t code =
            p.is_nf4 ? encode_codebook(narrow(v.at[i] / scale), upper) : encode_int4(v.at[i], scale, narrow);
        word |= code << nibble_shift(i);
      });
  using Word = std::conditional_t<kVectorSize<T> == 8, uint32_t, uint16_t>;
  store_bytes(p.data + v.first / 2, static_cast<Word>(word), v.count / 2);
}

template <class T>
__global__ void __launch_bounds__(kVectorThreads)
    modelopt_unpack(const __grid_constant__ Unpack p, const __grid_constant__ Runs scales,
                    const __grid_constant__ Codebook book) {
  Vector<T> v = own_vector<T>(p.count);
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize<T> / 2; ++i) {
    if (2 * i < v.count) word |= uint32_t{p.data[v.first / 2 + i]} << 8 * i;
  }
  const Codebook& nf4 = staged(book);
  if (v.count == 0) return;
  scales.for_each<kVectorSize<T>>(
      v.first, [&](float scale) { return p.is_nf4 ? rounded_to<__nv_bfloat16>(scale) : scale; },
      [&](int i, float scale) {
        const auto code = static_cast<int32_t>(word >> nibble_shift(i) & 15);
        v.at[i] = p.is_nf4 ? nf4.value[code] * scale : decode_int4(code, scale);
      });
  v.store(p.out);
}

// Rows are padded to whole blocks, so a block's vectors belong to neighbouring lanes of one warp.
template <class T>
__global__ void __launch_bounds__(kVectorThreads)
    modelopt_block_cast(const __grid_constant__ BlockCast p, const __grid_constant__ Divider row_vectors) {
  const int64_t row = row_vectors.quotient(thread_number());
  const int64_t col = (thread_number() - row * row_vectors.divisor()) * kVectorSize<T>;
  Vector<T> v(row * p.cols + col, row < p.rows ? p.cols - col : 0);
  v.load(p.x.data);
  int32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize<T>; ++i) amax = max_of(amax, counted_magnitude(v.at[i]));
  amax = reduce_lanes(amax, p.block / kVectorSize<T>, Max{});
  if (v.count == 0) return;
  const float global = p.global_amax ? p.global_amax[p.global_per_row ? row : 0] : 0.0f;
  const Factors<float> factors = block_factors<float, double>(amax, global, p);
#pragma unroll
  for (int i = 0; i < kVectorSize<T>; ++i) v.at[i] = block_value(v.at[i], factors, p.type);
  v.store(p.out);
}

Runs runs_of(const Nibbles& p) { return {p.scales, Divider(p.count / p.block), Divider(p.block)}; }

}  // namespace

void run(const FakeCast& p, const Device& device, void*) {
  with_float_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    launch("modelopt_fake_cast", p.is_e4m3 ? modelopt_fake_cast<T, true> : modelopt_fake_cast<T, false>,
           thread_for_each(ceil_div(p.count, kVectorSize<T>)), device, p,
           Runs{p.amax, Divider(p.amax_count), Divider(p.run)});
  });
}

void run(const Pack& p, const Device& device, void*) {
  with_float_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    launch("modelopt_pack", modelopt_pack<T>,
           thread_for_each(ceil_div(p.count, kVectorSize<T>), sizeof(Codebook)), device, p, runs_of(p),
           short_nf4_codebook());
  });
}

void run(const Unpack& p, const Device& device, void*) {
  with_float_type(p.out_dtype, [&](auto type) {
    using T = decltype(type);
    launch("modelopt_unpack", modelopt_unpack<T>,
           thread_for_each(ceil_div(p.count, kVectorSize<T>), sizeof(Codebook)), device, p, runs_of(p),
           short_nf4_codebook());
  });
}

void run(const BlockCast& p, const Device& device, void*) {
  with_float_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t row_vectors = round_up(p.cols, p.block) / kVectorSize<T>;
    launch("modelopt_block_cast", modelopt_block_cast<T>, thread_for_each(p.rows * row_vectors), device, p,
           Divider(row_vectors));
  });
}

}  // namespace qk::cuda
