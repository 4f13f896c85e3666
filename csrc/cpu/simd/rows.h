// Moves runs of values between tensors and fp32 buffers.
// Most kernels compute on buffers of whole vectors that stay in the cache. That keeps dtypes and tails out of
// their loops. Those that read a tensor in place are compiled for each dtype instead.
#pragma once

#include "cpu/simd/vector.h"
#include "problems/operands.h"

namespace qk::cpu {
namespace {

QK_INLINE F load_values(const uint8_t* from, DType dtype) {
  if (dtype == DType::float16) return load_half(from);
  return dtype == DType::bfloat16 ? load_bfloat(from) : load<F>(from);
}

QK_INLINE void store_values(uint8_t* to, DType dtype, F values) {
  if (dtype == DType::float16) return store_half(to, values);
  dtype == DType::bfloat16 ? store_u16(to, encode_bfloat(values)) : store(to, values);
}

// Calls `use` with a float dtype as a constant.
template <class Use>
QK_INLINE auto with_dtype(DType dtype, Use use) {
  if (dtype == DType::float16) return use(std::integral_constant<DType, DType::float16>{});
  if (dtype == DType::bfloat16) return use(std::integral_constant<DType, DType::bfloat16>{});
  return use(std::integral_constant<DType, DType::float32>{});
}

// Fewer than kLanes values, then zeros.
F load_some(const uint8_t* from, DType dtype, int64_t count) {
  uint8_t bytes[sizeof(F)] = {};
  memcpy(bytes, from, count * size_of(dtype));
  return load_values(bytes, dtype);
}

void store_some(uint8_t* to, DType dtype, F values, int64_t count) {
  uint8_t bytes[sizeof(F)];
  store_values(bytes, dtype, values);
  memcpy(to, bytes, count * size_of(dtype));
}

// Values [first, first + count) of `x`, then zeros to the end of a vector.
void read_row(Dense x, int64_t first, int64_t count, float* buffer) {
  const int64_t size = size_of(x.dtype), whole = count / kLanes * kLanes;
  const uint8_t* from = offset(x.data, first * size);
  for (int64_t i = 0; i < whole; i += kLanes) store(buffer + i, load_values(from + i * size, x.dtype));
  if (whole < count) store(buffer + whole, load_some(from + whole * size, x.dtype, count - whole));
}

// Whether a run in a tensor can stand in for a buffer.
QK_INLINE bool is_buffer(DType dtype, int64_t count) {
  return dtype == DType::float32 && count % kLanes == 0;
}

// As read_row, but without the copy where none is needed.
QK_INLINE const float* view_row(Dense x, int64_t first, int64_t count, float* buffer) {
  if (is_buffer(x.dtype, count)) return static_cast<const float*>(x.data) + first;
  read_row(x, first, count, buffer);
  return buffer;
}

// As view_row, for readers of any dtype.
QK_INLINE Dense whole_vectors(Dense x, int64_t first, int64_t count, float* buffer) {
  if (count % kLanes == 0) return {offset(x.data, first * size_of(x.dtype)), x.dtype};
  read_row(x, first, count, buffer);
  return {buffer};
}

void write_row(const float* buffer, int64_t count, void* out, DType dtype, int64_t first) {
  const int64_t size = size_of(dtype), whole = count / kLanes * kLanes;
  uint8_t* to = offset(out, first * size);
  for (int64_t i = 0; i < whole; i += kLanes) store_values(to + i * size, dtype, load<F>(buffer + i));
  if (whole < count) store_some(to + whole * size, dtype, load<F>(buffer + whole), count - whole);
}

}  // namespace
}  // namespace qk::cpu
