// Loading, quantizing and storing a chunk: the 32 bytes of x that one thread handles at a time.
//
// Chunks are numbered through the whole matrix. Rows and blocks hold whole chunks, so chunk i's codes start
// at i times their size, whatever the row.
#pragma once

#include "cuda/cast/codec.cuh"
#include "cuda/cast/rotate.cuh"
#include "cuda/common/divider.h"

namespace qk::cuda {

template <class T>
constexpr int kChunkSize = kChunkBytes / sizeof(T);

template <class T>
using ChunkFloats = Floats<kChunkSize<T>>;

struct RawChunk {
  uint4 first, second;
};

// Which two 16-byte vectors make a chunk.
//
// Adjacent ones, unless `paired`: then chunks 2i and 2i + 1 take their four vectors in turn. The L1 cache
// joins the two loads of a sector, but not the two stores, so fake quantization interleaves to store whole
// sectors.
struct Interleave {
  int paired;

  __device__ __forceinline__ int64_t first(int64_t chunk) const { return 2 * chunk - (chunk & paired); }
  __device__ __forceinline__ int gap() const { return 1 + paired; }
};

inline Interleave interleave_of(const Cast& cast) {
  const int64_t pair = 2 * kChunkBytes / size_of(cast.x.dtype);
  return {cast.values != nullptr && cast.layout.cols % pair == 0 && cast.layout.block_cols % pair == 0};
}

// From global memory.
__device__ __forceinline__ RawChunk load_chunk(const void* data, int64_t chunk, Interleave interleave = {}) {
  const uint4* first = static_cast<const uint4*>(data) + interleave.first(chunk);
#if __CUDA_ARCH__ >= 1000
  __builtin_assume(__isGlobal(first));  // In some kernels nvcc 13.0 loses track of that.
#endif
  return {first[0], first[interleave.gap()]};
}

template <class T>
__device__ __forceinline__ ChunkFloats<T> unpack_chunk(const RawChunk& raw) {
  ChunkFloats<T> values;
  unpack_vector<T>(raw.first, values.at);
  unpack_vector<T>(raw.second, values.at + kVectorSize<T>);
  return values;
}

template <class T>
__device__ __forceinline__ RawChunk pack_chunk(const ChunkFloats<T>& values) {
  return {pack_vector<T>(values.at), pack_vector<T>(values.at + kVectorSize<T>)};
}

__device__ __forceinline__ void store_chunk(void* data, int64_t chunk, const RawChunk& raw,
                                            Interleave interleave = {}) {
  uint4* first = static_cast<uint4*>(data) + interleave.first(chunk);
  first[0] = raw.first;
  first[interleave.gap()] = raw.second;
}

// The `index`th N values of an array of T that is aligned to 16 bytes.
template <class T, int N>
__device__ __forceinline__ Floats<N> load_floats(const void* data, int64_t index) {
  constexpr int kVectors = N / kVectorSize<T>;
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    unpack_vector<T>(static_cast<const uint4*>(data)[index * kVectors + i], values.at + i * kVectorSize<T>);
  }
  return values;
}

// What is to be quantized of a chunk: its values, smoothed and rotated if the cast says so. In a cast that
// rotates, the whole warp must call it, with chunks as rotate() wants them.
template <class T>
__device__ __forceinline__ ChunkFloats<T> values_of(const RawChunk& raw, int64_t chunk, const Cast& cast,
                                                    const Divider& row_chunks) {
  ChunkFloats<T> values = unpack_chunk<T>(raw);
  if (cast.smooth != nullptr) {
    const float* smooth = cast.smooth + row_chunks.remainder(chunk) * kChunkSize<T>;
#pragma unroll
    for (int i = 0; i < kChunkSize<T>; i += 4) {
      const Floats<4> factors = load_floats<float, 4>(smooth + i, 0);
#pragma unroll
      for (int j = 0; j < 4; ++j) values.at[i + j] /= factors.at[j];
    }
  }
  if (cast.rotate > 1) rotate(values, chunk, cast.rotate);
  return values;
}

// In the widest accesses that the size of a chunk's codes keeps aligned.
template <int kBits, int N>
__device__ __forceinline__ void store_codes(uint8_t* data, int64_t chunk, const Packed<N>& packed) {
  constexpr int kBytes = N * kBits / 8;
  const uint32_t* words = packed.words;
  uint8_t* target = data + chunk * kBytes;
  if constexpr (kBytes == 16) {
    *reinterpret_cast<uint4*>(target) = make_uint4(words[0], words[1], words[2], words[3]);
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(target) = make_uint2(words[0], words[1]);
  } else {
    using Unit =
        std::conditional_t<kBytes % 4 == 0, uint32_t, std::conditional_t<kBytes % 2 == 0, uint16_t, uint8_t>>;
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += sizeof(Unit)) {
      *reinterpret_cast<Unit*>(target + byte) = static_cast<Unit>(words[byte / 4] >> byte % 4 * 8);
    }
  }
}

// Stores the codes of quotients that divide() made.
template <int N>
__device__ __forceinline__ void emit_codes(const Floats<N>& quotients, const Scale& scale, int64_t chunk,
                                           const Cast& cast) {
  Packed<N> packed{};
  if (scale.multiplier == scale.multiplier) packed = encode_all(quotients, scale.zero_point, cast.layout);
  with_bits(cast.layout.element.bits,
            [&](auto bits) { store_codes<bits.value>(cast.out.data, chunk, packed); });
}

// Stores a chunk's codes, or the values that they stand for.
template <class T>
__device__ __forceinline__ void emit(ChunkFloats<T>& values, int32_t peak, const Scale& scale, int64_t chunk,
                                     const Cast& cast, Interleave interleave) {
  divide(values, scale, peak, cast.layout.scale);
  if (cast.values == nullptr) return emit_codes(values, scale, chunk, cast);
  round_all(values, peak, scale.zero_point, cast.layout);
#pragma unroll
  for (int i = 0; i < kChunkSize<T>; ++i) values.at[i] *= scale.multiplier;
  // Twice the largest element covers an integer's extra negative code, and a given zero point may be any
  // int8. Nearly every block passes.
  constexpr float kLimit = finite_max(kDTypeOf<T>);
  const float reach = cast.layout.has_zero_point ? 256.0f : 2.0f * cast.layout.element.max;
  if (reach * scale.multiplier > kLimit) {
#pragma unroll
    for (int i = 0; i < kChunkSize<T>; ++i) values.at[i] = clamp(values.at[i], -kLimit, kLimit);
  }
  store_chunk(cast.values, chunk, pack_chunk<T>(values), interleave);
}

}  // namespace qk::cuda
