// The emulated twin of csrc/cuda/common/ptx.cuh. runtime/ptx.cpp has the instructions that take some work.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace qk::emulator {

enum class MmaType { int8, e4m3, e5m2, bfloat, half };

// `c` is four int32 for int8, else four floats.
void mma(MmaType type, void* c, const uint32_t* a, const uint32_t* b);
void wait_copies(size_t pending);

}  // namespace qk::emulator

namespace qk::cuda::ptx {

uint32_t shared_address(const void* shared);
uint32_t load_shared(uint32_t address);
uint8_t* at_address(uint32_t address, size_t bytes, size_t alignment);

template <class T>
T& shared_at(uint32_t address) {
  return *reinterpret_cast<T*>(at_address(address, sizeof(T), alignof(T)));
}

inline uint4 load_once(const void* global) { return __ldg(static_cast<const uint4*>(global)); }

inline void prefetch(const void* global) { __ldg(static_cast<const uint8_t*>(global)); }

void copy_async(void* shared, const void* global, bool valid);
void copy_async(uint32_t shared, const void* global, bool valid);
void commit_copies();

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

void load_matrices(uint32_t (&out)[4], const void* shared);
void load_matrices(uint32_t (&out)[4], uint32_t shared);
inline uint32_t block_index() { return blockIdx.x; }
inline uint32_t keep_or_zero(uint32_t value, bool keep) { return keep ? value : 0; }
inline uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) { return (value & mask) ^ flip; }
inline uint32_t half_twice(uint32_t word, bool high) { return (high ? word >> 16 : word & 0xFFFF) * 0x10001; }
uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c);
uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t c);
uint32_t fma_bfloat2(uint32_t a, uint32_t b, uint32_t c);

inline void mma_int8(int32_t (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(emulator::MmaType::int8, c, a, b);
}

inline void mma_bfloat(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(emulator::MmaType::bfloat, c, a, b);
}

inline void mma_half(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(emulator::MmaType::half, c, a, b);
}

inline void mma_e4m3(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(emulator::MmaType::e4m3, c, a, b);
}

inline void mma_e5m2(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(emulator::MmaType::e5m2, c, a, b);
}

}  // namespace qk::cuda::ptx
