// Reading and writing fp32, fp16 and bf16 as floats. Stores round ties to even and overflow to Inf.
#pragma once

#include <cuda_runtime.h>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "problems/cast.h"

namespace qk::cuda {

// Calls `f` with a value of the C++ type that a float dtype names.
template <class F>
auto with_float_type(DType dtype, F f) {
  if (dtype == DType::float16) return f(__half{});
  if (dtype == DType::bfloat16) return f(__nv_bfloat16{});
  return f(float{});
}

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::float32
                           : std::is_same_v<T, __half> ? DType::float16
                                                       : DType::bfloat16;

// ---- One value, of a dtype known at run time

__device__ __forceinline__ float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::float16 ? __half2float(__ushort_as_half(code)) : decode_bfloat(code);
}

__device__ __forceinline__ float load_float(const Dense& dense, int64_t index) {
  return load_float(dense.data, dense.dtype, index);
}

__device__ __forceinline__ void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::float16
                                              ? __half_as_ushort(__float2half_rn(value))
                                              : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

// ---- Two 16-bit values in a word, the first in its low half

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(__half2_raw{static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)});
  } else {
    return {bit_cast<float>(word << 16), bit_cast<float>(word & 0xFFFF0000u)};
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(static_cast<__half2_raw>(__floats2half2_rn(first, second)));
  } else {
    return bit_cast<uint32_t>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(first, second)));
  }
}

// ---- A vector: the 16 bytes of one memory access. `values` must point into an array indexed by constants.

template <class T>
constexpr int kVectorSize = 16 / sizeof(T);

template <class T>
__device__ __forceinline__ void unpack_vector(uint4 vector, float* values) {
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = bit_cast<float>(words[i]);
    } else {
      const float2 pair = unpack_pair<T>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <class T>
__device__ __forceinline__ uint4 pack_vector(const float* values) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = bit_cast<uint32_t>(values[i]);
    } else {
      words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace qk::cuda
