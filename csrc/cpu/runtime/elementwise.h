// For kernels that go from one tensor straight to another, a vector at a time, with no buffer between.
#pragma once

#include "cpu/runtime/workers.h"
#include "cpu/simd/rows.h"

namespace qk::cpu {
namespace {

// Far enough ahead to cover memory's latency, and across the page boundaries that stop the hardware's own.
constexpr int64_t kPrefetchBytes = 4096;

// The vector at element `i` of a run that ends at `end`, with zeros past that.
QK_INLINE F read_vector(const Dense& x, int64_t i, int64_t end) {
  const uint8_t* from = offset(x.data, i * size_of(x.dtype));
  prefetch(from, kPrefetchBytes);
  return i + kLanes <= end ? load_values(from, x.dtype) : load_some(from, x.dtype, end - i);
}

QK_INLINE void write_vector(void* out, DType dtype, int64_t i, int64_t end, F values) {
  uint8_t* to = offset(out, i * size_of(dtype));
  prefetch(to, kPrefetchBytes);
  i + kLanes <= end ? store_values(to, dtype, values) : store_some(to, dtype, values, end - i);
}

QK_INLINE F rounded_to(DType dtype, F values) {
  if (dtype == DType::float32) return values;
  if (dtype == DType::bfloat16) return F(U(encode_bfloat(values)) << 16);
  uint8_t halves[2 * kLanes];
  store_half(halves, values);
  return load_half(halves);
}

// The plan of a problem with `count` elements and no scratch. Workers call `kRun(problem, begin, end)`, where
// `begin` is a multiple of kLanes.
template <class Problem, void kRun(Problem problem, int64_t begin, int64_t end)>
struct ElementwisePlan {
  const Problem& problem;
  const Device& device;

  ElementwisePlan(const Problem& problem, const Device& device, Arena&) : problem(problem), device(device) {}

  void run() const {
    const int64_t vectors = ceil_div(problem.count, kLanes);
    parallel_for(device, workers_for(device, problem.count, vectors), vectors, grain_for(kLanes),
                 [&](int64_t, int64_t first, int64_t end) {
                   kRun(problem, first * kLanes, std::min(end * kLanes, problem.count));
                 });
  }
};

}  // namespace
}  // namespace qk::cpu
