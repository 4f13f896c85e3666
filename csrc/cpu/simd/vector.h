// Vector types of QK_LANES 32-bit lanes, and what can be said of them without intrinsics.
//
// Everything in csrc/cpu's kernel headers is compiled once for each instruction set, so it all has internal
// linkage. scalar.h describes the primitives that each set adds to this file.
#pragma once

#include "cpu/runtime/backend.h"

namespace qk::cpu {
namespace {

constexpr int kLanes = QK_LANES;

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));  // For logical shifts and sums that may wrap.
using H = int16_t __attribute__((vector_size(4 * kLanes)));   // Two to a lane.
using UH = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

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

// Copies `count` bytes, or kSize if that is fewer.
template <int64_t kSize>
QK_INLINE void copy_up_to(void* to, const void* from, int64_t count) {
  count >= kSize ? memcpy(to, from, kSize) : memcpy(to, from, count);
}

// Hides where a value came from, so that addresses are formed from it and not worked out afresh.
template <class T>
QK_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Holds GCC to the order written. It would finish one chain of operations before it started the next, with
// each step waiting for the last.
QK_INLINE F in_order(F value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// For a loaded value with several uses, each of which GCC would load again.
QK_INLINE U in_register(U value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// For unrolled loops. Given a plain sum, GCC keeps a pointer for each iteration, and spills them to vector
// registers.
template <class T>
QK_INLINE void advance(T*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

template <class Body, int... index>
QK_INLINE void unrolled(Body body, std::integer_sequence<int, index...>) {
  (body(std::integral_constant<int, index>{}), ...);
}

// Calls `body` with each constant below kCount. QK_UNROLL may act too late for an array to leave the stack.
template <int kCount, class Body>
QK_INLINE void unrolled(Body body) {
  unrolled(body, std::make_integer_sequence<int, kCount>{});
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

// Lane i of the result is lane `kSource(i)` of `a` followed by `b`.
template <int kSource(int), class V, size_t... lane>
QK_INLINE V shuffle(V a, V b, std::index_sequence<lane...>) {
  // As floats, because GCC uses vshufps only for them.
#ifdef __clang__
  return V(__builtin_shufflevector(F(a), F(b), kSource(lane)...));
#else
  return V(__builtin_shuffle(F(a), F(b), I{kSource(lane)...}));
#endif
}

template <int kFirst>
constexpr int every_other(int lane) {
  return kFirst + 2 * lane;
}

// The even (0) or odd (1) lanes of `a`, then those of `b`.
template <int kFirst, class V>
QK_INLINE V alternate_lanes(V a, V b) {
  return shuffle<every_other<kFirst>>(a, b, std::make_index_sequence<kLanes>{});
}

// Reductions and transpositions alternate lanes, in steps that bring together 2, 4, ... vectors. AVX2 is slow
// to move single lanes between the halves of a register, so it alternates them within each half, and in the
// last step alternates the halves.
constexpr int kNearLanes = kLanes == 8 ? 4 : kLanes;

template <int kFirst, int kVectors, int kNear>
constexpr int step_source(int lane) {
  const int part = lane / kNear, place = lane % kNear, from = every_other<kFirst>(place);
  if (kVectors > kNear) return every_other<kFirst>(part) * kNear + place;
  return from / kNear * kLanes + part * kNear + from % kNear;
}

template <int kFirst, int kVectors, int kNear = kNearLanes, class V>
QK_INLINE V alternating_step(V a, V b) {
  return shuffle<step_source<kFirst, kVectors, kNear>>(a, b, std::make_index_sequence<kLanes>{});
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

template <class Op, int kWidth = 2, class V>
QK_INLINE auto reduce(V value) {
  value = Op{}(alternating_step<0, kWidth>(value, value), alternating_step<1, kWidth>(value, value));
  if constexpr (kWidth < kLanes) {
    return reduce<Op, 2 * kWidth>(value);
  } else {
    return +value[0];
  }
}

// Lane i of the result reduces rows[i]. It costs about as much as four reductions done one at a time.
template <class Op, int kCount = kLanes, class V>
QK_INLINE V reduce_each(const V* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    const V a = reduce_each<Op, kCount / 2>(rows), b = reduce_each<Op, kCount / 2>(rows + kCount / 2);
    return Op{}(alternating_step<0, kCount>(a, b), alternating_step<1, kCount>(a, b));
  }
}

constexpr int interleaved_halves(int lane) { return lane / 2 + lane % 2 * (kLanes / 2); }

// As reduce_each, for half as many rows: lane i reduces the ith half of one.
template <class Op, class V>
QK_INLINE V reduce_halves(const V* rows) {
  const V lanes = reduce_each<Op, kLanes / 2>(rows);
  if constexpr (kNearLanes == kLanes) return lanes;
  return shuffle<interleaved_halves>(lanes, lanes, std::make_index_sequence<kLanes>{});
}

// Each step swaps one bit of an element's row number for one of its lane number.
template <int kWidth = 2>
QK_INLINE void transpose(U (&rows)[kLanes]) {
  U next[kLanes];
  QK_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    next[i] = alternating_step<0, kWidth>(rows[2 * i], rows[2 * i + 1]);
    next[i + kLanes / 2] = alternating_step<1, kWidth>(rows[2 * i], rows[2 * i + 1]);
  }
  QK_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  if constexpr (kWidth < kLanes) transpose<2 * kWidth>(rows);
}

// Sixteen floats that `lookup` can index.
struct Table {
  F part[16 / kLanes];
};

}  // namespace
}  // namespace qk::cpu
