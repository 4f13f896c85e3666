// All inline PTX. The emulator replaces this header with its twin,
// tests/emulator/include/cuda/common/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace qk::cuda::ptx {

// ---- Memory

// Arithmetic on these is 32 bits wide, and can fold the base into an instruction that is needed anyway.
__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ __forceinline__ uint32_t load_shared(uint32_t address) {
  return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// For data that is read once: it bypasses L1, and L2 fetches the rest of the line for the next warp.
__device__ __forceinline__ uint4 load_once(const void* global) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  return v;
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts copying 16 bytes, or writing 16 zeros if not `valid`, and then `global` is not read.
__device__ __forceinline__ void copy_async(uint32_t shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_async(void* shared, const void* global, bool valid) {
  copy_async(shared_address(shared), global, valid);
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `kPending` groups of this thread. Other threads' copies need a barrier too.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane 8i + r names row r of matrix i, and lane 4r + t receives that
// row's t-th word in out[i].
__device__ __forceinline__ void load_matrices(uint32_t (&out)[4], uint32_t shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared)
               : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&out)[4], const void* shared) {
  load_matrices(out, shared_address(shared));
}

// blockIdx.x, read anew each time: what follows from it is computed again instead of holding registers.
__device__ __forceinline__ uint32_t block_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// ---- Arithmetic

// `keep ? value : 0`, computed where it is written. The compiler would move that expression to its use.
__device__ __forceinline__ uint32_t keep_or_zero(uint32_t value, bool keep) {
  uint32_t d;
  asm volatile("slct.b32.s32 %0, %1, 0, %2;" : "=r"(d) : "r"(value), "r"(keep ? 0 : -1));
  return d;
}

// (value & mask) ^ flip. With two constants the compiler would make that two instructions.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(d) : "r"(value), "r"(mask), "r"(flip));  // (0xF0 & 0xCC) ^ 0xAA
  return d;
}

// One half of a word in both. It costs no instruction where a 16-bit multiply-add takes it, which can pick a
// half. ptxas does not always see that in a byte permute.
__device__ __forceinline__ uint32_t half_twice(uint32_t word, bool high) {
  uint16_t halves[2];
  uint32_t d;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(d) : "h"(halves[high]));
  return d;
}

// c plus the dot product of four unsigned bytes.
__device__ __forceinline__ uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// These round once, to nearest even, and keep subnormals.
__device__ __forceinline__ uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

__device__ __forceinline__ uint32_t fma_bfloat2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// ---- Tensor cores
//
// c[16, 8] += a[16, k] @ b[8, k].T, where k elements fill 32 bytes. Counted in words, every type has the same
// layout. Lane 4g + t holds:
//   a[0], a[2]: words t and t + 4 of row g       b[0], b[1]: words t and t + 4 of row g
//   a[1], a[3]: the same of row g + 8
//   c[0], c[1]: columns 2t and 2t + 1 of row g   c[2], c[3]: the same of row g + 8

#define QK_MMA(instruction, sum)                                                  \
  asm volatile("mma.sync.aligned." instruction                                    \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ __forceinline__ void mma_int8(int32_t (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  QK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

__device__ __forceinline__ void mma_bfloat(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  QK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

__device__ __forceinline__ void mma_half(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  QK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

// The FP8 forms begin at sm_89, where they keep only 14 bits of their sums. On sm_90 and sm_100 they are no
// instructions: ptxas converts to fp16.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#undef QK_MMA
#define QK_MMA(instruction, sum) __trap()
#endif

__device__ __forceinline__ void mma_e4m3(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  QK_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

__device__ __forceinline__ void mma_e5m2(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  QK_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
}

#undef QK_MMA

}  // namespace qk::cuda::ptx
