// A thread block computes RMSNorm, LayerNorm or a gated unit of one row, and keeps the result in fp32.
//
// The row is cut into pieces, and thread t of T takes pieces t, t + T... at every step. It reads back only
// what it kept itself, so the only barriers are those of the sums.
#pragma once

#include "cuda/cast/chunk.cuh"
#include "cuda/common/activation.cuh"

namespace qk::cuda {

// Pieces that are chunks, kept in shared memory or in scratch.
template <class T>
struct ChunkPieces {
  static constexpr int kSize = kChunkSize<T>;
  using Index = int;
  using Raw = RawChunk;
  using Values = Floats<kSize>;

  Index count;
  uint4* kept;
  // A piece is several vectors of floats. In scratch they are in the row's order. In shared memory, all first
  // vectors come first, so that a warp's accesses meet no bank twice.
  int piece_stride, vector_stride;

  __device__ __forceinline__ Raw load(const void* data, int64_t piece) const {
    return load_chunk(data, piece);
  }
  __device__ __forceinline__ Values unpack(const Raw& raw) const { return unpack_chunk<T>(raw); }

  // Returns the values as they were rounded.
  __device__ __forceinline__ Values store(void* data, int64_t piece, const Values& values) const {
    const RawChunk raw = pack_chunk<T>(values);
    store_chunk(data, piece, raw);
    return unpack_chunk<T>(raw);
  }

  __device__ __forceinline__ Values parameter(const Dense& dense, Index piece) const {
    if (dense.dtype == DType::float16) return load_floats<__half, kSize>(dense.data, piece);
    if (dense.dtype == DType::bfloat16) return load_floats<__nv_bfloat16, kSize>(dense.data, piece);
    return load_floats<float, kSize>(dense.data, piece);
  }

  __device__ __forceinline__ void keep(Index piece, const Values& values) const {
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      kept[piece * piece_stride + i * vector_stride] = pack_vector<float>(values.at + 4 * i);
    }
  }

  __device__ __forceinline__ Values recall(Index piece) const {
    Values values;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      unpack_vector<float>(kept[piece * piece_stride + i * vector_stride], values.at + 4 * i);
    }
    return values;
  }
};

// Pieces that are single elements, kept in scratch: for any length and alignment.
struct ElementPieces {
  static constexpr int kSize = 1;
  using Index = int64_t;
  using Raw = float;
  using Values = Floats<1>;

  Index count;
  float* kept;
  DType dtype;

  __device__ __forceinline__ Raw load(const void* data, int64_t piece) const {
    return load_float(data, dtype, piece);
  }
  __device__ __forceinline__ Values unpack(Raw raw) const { return {raw}; }

  __device__ __forceinline__ Values store(void* data, int64_t piece, const Values& values) const {
    store_float(data, dtype, piece, values.at[0]);
    return {load(data, piece)};
  }

  __device__ __forceinline__ Values parameter(const Dense& dense, Index piece) const {
    return {load_float(dense, piece)};
  }

  __device__ __forceinline__ void keep(Index piece, const Values& values) const {
    kept[piece] = values.at[0];
  }
  __device__ __forceinline__ Values recall(Index piece) const { return {kept[piece]}; }
};

// values[i] = f(values[i], others[i])
template <int N, class F>
__device__ __forceinline__ void combine(Floats<N>& values, const Floats<N>& others, F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = f(values.at[i], others.at[i]);
}

template <int N>
__device__ __forceinline__ float sum_of(const Floats<N>& values) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += values.at[i];
  return sum;
}

template <int N>
__device__ __forceinline__ float sum_of_squares(const Floats<N>& values) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(values.at[i], values.at[i], sum);
  return sum;
}

// Calls `f(piece, its values in x, its raw piece of other)` for this thread's pieces of a row, with the next
// ones already on their way from memory. `other` may be null.
template <class Pieces, class F>
__device__ __forceinline__ void read_row(const Pieces& pieces, int64_t row, const void* x, const void* other,
                                         F f) {
  typename Pieces::Raw next_x{}, next_other{};
  const auto fetch = [&](typename Pieces::Index piece) {
    if (piece >= pieces.count) return;
    next_x = pieces.load(x, row * pieces.count + piece);
    if (other != nullptr) next_other = pieces.load(other, row * pieces.count + piece);
  };
  fetch(threadIdx.x);
#pragma unroll 1
  for (typename Pieces::Index piece = threadIdx.x; piece < pieces.count; piece += blockDim.x) {
    const auto raw_x = next_x, raw_other = next_other;
    fetch(piece + blockDim.x);
    f(piece, pieces.unpack(raw_x), raw_other);
  }
}

// Calls `f(piece, its values)` for the pieces that this thread kept.
template <class Pieces, class F>
__device__ __forceinline__ void revisit_row(const Pieces& pieces, F f) {
#pragma unroll 1
  for (typename Pieces::Index piece = threadIdx.x; piece < pieces.count; piece += blockDim.x) {
    f(piece, pieces.recall(piece));
  }
}

template <class Pieces, class Finish>
__device__ __forceinline__ void normalize_row(const FusedCast& fused, int64_t row, const Pieces& pieces,
                                              Finish finish) {
  const RowFunction& f = fused.function;
  const bool centred = f.kind == RowFunction::Kind::layer_norm;
  const auto mean_of = [&](float share) {
    const float sum = reduce_team(share, blockDim.x, Sum{}, shared_memory<CastShared>()->sums);
    return sum / static_cast<float>(fused.cast.layout.cols);
  };

  float share = 0.0f;
  read_row(pieces, row, fused.cast.x.data, f.residual, [&](auto piece, auto values, const auto& residual) {
    if (f.residual != nullptr) {
      combine(values, pieces.unpack(residual), Sum{});
      values = pieces.store(f.residual, row * pieces.count + piece, values);
    }
    pieces.keep(piece, values);
    share += centred ? sum_of(values) : sum_of_squares(values);
  });

  // The variance takes its own pass: as a difference of two means it would cancel when the mean is large.
  const auto variance_of_kept = [&] {
    if (centred) {
      const float mean = mean_of(share);
      share = 0.0f;
      revisit_row(pieces, [&](auto piece, auto values) {
#pragma unroll
        for (int i = 0; i < Pieces::kSize; ++i) values.at[i] -= mean;
        pieces.keep(piece, values);
        share += sum_of_squares(values);
      });
    }
    return mean_of(share);
  };
  float variance = variance_of_kept() + f.eps;

  // The rare row whose squares overflow or underflow starts again, times a power of two that the gain undoes.
  // All threads hold the same variance, so all of them reach the barriers inside.
  if (!(variance >= 0x1p-100f && variance <= kFloatMax)) {
    const float by = variance < 1.0f ? 0x1p90f : 0x1p-80f;
    const void* source = f.residual != nullptr ? f.residual : fused.cast.x.data;
    share = 0.0f;
    read_row(pieces, row, source, nullptr, [&](auto piece, auto values, const auto&) {
#pragma unroll
      for (int i = 0; i < Pieces::kSize; ++i) values.at[i] *= by;
      pieces.keep(piece, values);
      share += centred ? sum_of(values) : sum_of_squares(values);
    });
    // A positive eps must not vanish, or a constant row would be 0 / 0.
    variance = variance_of_kept() + (f.eps > 0.0f ? fmaxf(f.eps * by * by, 0x1p-126f) : f.eps * by * by);
  }

  const float gain = 1.0f / sqrtf(variance);
  revisit_row(pieces, [&](auto piece, auto values) {
#pragma unroll
    for (int i = 0; i < Pieces::kSize; ++i) values.at[i] *= gain;
    if (f.weight.data != nullptr) {
      combine(values, pieces.parameter(f.weight, piece), [](float value, float by) { return value * by; });
    }
    if (f.bias.data != nullptr) combine(values, pieces.parameter(f.bias, piece), Sum{});
    finish(piece, values);
  });
}

// Leaves the row's result with `pieces`, and shows each of this thread's pieces to `observe(values)`.
template <class Pieces, class Observe>
__device__ __forceinline__ void compute_row(const FusedCast& fused, int64_t row, const Pieces& pieces,
                                            Observe observe) {
  const RowFunction& f = fused.function;
  const auto finish = [&](auto piece, const auto& values) {
    pieces.keep(piece, values);
    observe(values);
  };
  if (f.kind != RowFunction::Kind::glu) return normalize_row(fused, row, pieces, finish);
  read_row(pieces, row, fused.cast.x.data, f.up, [&](auto piece, auto values, const auto& up) {
    activate_all(values.at, f.activation);
    combine(values, pieces.unpack(up), [](float gate, float by) { return gate * by; });
    finish(piece, values);
  });
}

}  // namespace qk::cuda
