// For kernels in which each thread takes one vector of consecutive elements, wherever it lies.
#pragma once

#include "cuda/common/dense.cuh"
#include "cuda/common/launch.cuh"

namespace qk::cuda {

constexpr int kVectorThreads = 256;

inline LaunchShape thread_for_each(int64_t vectors, size_t shared_bytes = 0) {
  return {ceil_div(vectors, kVectorThreads), kVectorThreads, shared_bytes};
}

__device__ __forceinline__ int64_t thread_number() {
  return int64_t{blockIdx.x} * kVectorThreads + threadIdx.x;
}

// Elements [first, first + count) of a tensor of T. A whole, aligned vector moves in one access.
template <class T>
struct Vector {
  static constexpr int kSize = kVectorSize<T>;

  int64_t first;
  int count;
  float at[kSize];

  // `available` elements follow `first`. Those that do not exist are 0.
  __device__ __forceinline__ Vector(int64_t first, int64_t available)
      : first(first), count(static_cast<int>(clamp(available, 0, kSize))), at{} {}

  __device__ __forceinline__ bool is_one_access(const void* data) const {
    return count == kSize && (reinterpret_cast<uintptr_t>(data) + first * sizeof(T)) % 16 == 0;
  }

  __device__ __forceinline__ void load(const void* data) {
    if (is_one_access(data)) {
      return unpack_vector<T>(*reinterpret_cast<const uint4*>(static_cast<const T*>(data) + first), at);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) at[i] = load_float(data, kDTypeOf<T>, first + i);
    }
  }

  __device__ __forceinline__ void store(void* data) const {
    if (is_one_access(data)) {
      *reinterpret_cast<uint4*>(static_cast<T*>(data) + first) = pack_vector<T>(at);
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) store_float(data, kDTypeOf<T>, first + i, at[i]);
    }
  }
};

// This thread's vector of `count` elements in all.
template <class T>
__device__ __forceinline__ Vector<T> own_vector(int64_t count) {
  const int64_t first = thread_number() * kVectorSize<T>;
  return {first, count - first};
}

// The low `count` bytes of `word`, in one access if that is all of them and `to` is aligned.
template <class Word>
__device__ __forceinline__ void store_bytes(void* to, Word word, int count) {
  if (count == sizeof(Word) && reinterpret_cast<uintptr_t>(to) % sizeof(Word) == 0) {
    *static_cast<Word*>(to) = word;
  } else {
    for (int i = 0; i < count; ++i) static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(word >> 8 * i);
  }
}

template <class T>
__device__ __forceinline__ float rounded_to(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return unpack_pair<T>(pack_pair<T>(value, 0.0f)).x;
  }
}

}  // namespace qk::cuda
