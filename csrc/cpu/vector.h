// Vector types of QK_LANES 32-bit lanes, and what can be said of them without intrinsics.
//
// Everything in csrc/cpu's kernel headers is compiled once for each instruction set, so it all has internal
// linkage. isa/scalar.cpp describes the primitives that each set adds to this file.
#pragma once

#include "formats/dtype.h"

namespace qk::cpu {
namespace {

constexpr int kLanes = QK_LANES;

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));  // For logical shifts and sums that may wrap.
using H = int16_t __attribute__((vector_size(4 * kLanes)));   // Two to a lane.
using UH = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class V>
QK_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof(value));
  return value;
}

template <class V>
QK_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof(value));
}

QK_INLINE const uint8_t* offset(const void* base, int64_t bytes) {
  return static_cast<const uint8_t*>(base) + bytes;
}
QK_INLINE uint8_t* offset(void* base, int64_t bytes) { return static_cast<uint8_t*>(base) + bytes; }

// For unrolled loops. Given a plain sum, GCC keeps a pointer for each iteration, and spills them to vector
// registers.
template <class T>
QK_INLINE void advance(T*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

QK_INLINE uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Into L2, or L1 for a line about to be written. The address may lie past the end of an array, so it is not
// formed as a pointer into one.
template <bool kToWrite = false>
QK_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(address(base) + bytes), kToWrite, kToWrite ? 3 : 2);
}

// Into L1, for a line that is read within the next few hundred nanoseconds.
QK_INLINE void prefetch_near(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(address(base) + bytes), 0, 3);
}

QK_INLINE F to_float(I value) { return __builtin_convertvector(value, F); }

template <size_t... lane>
QK_INLINE I lane_numbers(std::index_sequence<lane...>) {
  return I{lane...};
}

QK_INLINE I lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>{}); }

// Clears the lanes from `count` on.
QK_INLINE F first_lanes(F value, int64_t count) {
  return lane_numbers() < static_cast<int32_t>(count) ? value : F{};
}

template <int kFirst, class V, size_t... lane>
QK_INLINE V alternate_lanes(V a, V b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + 2 * lane)...);
#else
  return __builtin_shuffle(a, b, I{(kFirst + 2 * lane)...});
#endif
}

// The even (0) or odd (1) lanes of `a`, then those of `b`.
template <int kFirst, class V>
QK_INLINE V alternate_lanes(V a, V b) {
  return alternate_lanes<kFirst>(a, b, std::make_index_sequence<kLanes>{});
}

struct Sum {
  template <class V>
  QK_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  template <class V>
  QK_INLINE V operator()(V a, V b) const {
    return max_of(a, b);
  }
};

template <class Op, class V>
QK_INLINE auto reduce(V value) {
  QK_UNROLL
  for (int width = kLanes; width > 1; width /= 2) {
    value = Op{}(alternate_lanes<0>(value, value), alternate_lanes<1>(value, value));
  }
  return +value[0];
}

// Lane i of the result reduces rows[i], or with half as many rows, the ith half of one. It costs about as
// much as four reductions done one at a time.
template <class Op, int kCount = kLanes, class V>
QK_INLINE V reduce_each(const V* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    const V a = reduce_each<Op, kCount / 2>(rows), b = reduce_each<Op, kCount / 2>(rows + kCount / 2);
    return Op{}(alternate_lanes<0>(a, b), alternate_lanes<1>(a, b));
  }
}

// Each round rotates the bits of an element's (row, lane) index by one place.
template <int kWidth = kLanes>
QK_INLINE void transpose(U (&rows)[kLanes]) {
  U next[kLanes];
  QK_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    next[i] = alternate_lanes<0>(rows[2 * i], rows[2 * i + 1]);
    next[i + kLanes / 2] = alternate_lanes<1>(rows[2 * i], rows[2 * i + 1]);
  }
  QK_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  if constexpr (kWidth > 2) transpose<kWidth / 2>(rows);
}

// Sixteen floats that `lookup` can index.
struct Table {
  F part[16 / kLanes];
};

}  // namespace
}  // namespace qk::cpu
