// Stands in for CUDA's header of this name, so that a host compiler can build the real kernels and launchers.
// Types, and the fp16, bf16 and FP8 conversions, are the toolkit's own. Add intrinsics as kernels need them.
#pragma once

#include <math.h>

#include <cstring>
#include <functional>
#include <tuple>

#define QK_EMULATED
#define __CUDA_ARCH_LIST__ 800, 890, 900
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __grid_constant__
// Valid only on the extern array of launch.cuh. A kernel's own `__shared__` variable would silently be
// private to each thread; this way it does not compile.
#define __shared__ __attribute__((weak))

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include "emulator.h"

// Forced inlining multiplies the sanitizers' compile time and buys nothing here.
#undef __forceinline__
#define __forceinline__ inline
#define always_inline

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

// ---- Launching

namespace qk::emulator {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread);
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Args&&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel's parameters are limited to 4 KB");
  const std::tuple<Params...> params(args...);
  return qk::emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                              [&] { std::apply(kernel, params); });
}

template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class... Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Params...)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

// ---- Barriers, shuffles and votes

inline void __syncthreads(int line = __builtin_LINE()) { qk::emulator::block_barrier(false, line); }

inline bool __syncthreads_or(bool predicate, int line = __builtin_LINE()) {
  return qk::emulator::block_barrier(predicate, line);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  qk::emulator::ballot(mask, false, line);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  return qk::emulator::ballot(mask, predicate, line);
}

inline bool __any_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  return qk::emulator::ballot(mask, predicate, line) != 0;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= 8);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const int first = qk::emulator::lane() / width * width;
  bits = qk::emulator::shuffle(mask, bits, first + (source & (width - 1)), line);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, qk::emulator::lane() ^ flip, 32, line);
}

// ---- Memory. Only one thread runs at a time, so every access is atomic.

template <class T>
T __ldg(const T* pointer) {
  qk::emulator::check_global(pointer, sizeof(T));
  return *pointer;
}

template <class T>
void __stwb(T* pointer, T value) {
  qk::emulator::check_global(pointer, sizeof(T));
  *pointer = value;
}

template <class T>
T atomicMax(T* pointer, T value) {
  const T old = *pointer;
  *pointer = old > value ? old : value;
  return old;
}

template <class T>
T atomicAdd(T* pointer, T value) {
  const T old = *pointer;
  *pointer = old + value;
  return old;
}

inline void __threadfence() {}

// ---- Arithmetic. The emulator is built without contraction, so each operator rounds once.

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0.0f * (1.0f / b) : 1.0f / b); }
inline float __frcp_rn(float a) { return 1.0f / a; }
inline float __saturatef(float a) { return a >= 1.0f ? 1.0f : a > 0.0f ? a : 0.0f; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(static_cast<unsigned __int128>(a) * b >> 64);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline int32_t __float2int_rn(float a) {
  return a != a ? 0 : a >= 0x1p31f ? INT32_MAX : a <= -0x1p31f ? INT32_MIN : static_cast<int32_t>(rintf(a));
}
