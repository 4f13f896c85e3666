// The fast Walsh-Hadamard transform, on its own and as a step of a cast.
#pragma once

#include "cpu/runtime/elementwise.h"

namespace qk::cpu {
namespace {

template <int kStride>
constexpr int butterfly_partner(int lane) {
  return lane ^ kStride;
}

// The strides from kStride up to, but not including, kEnd, all within a vector. A product with 1 or -1 is
// exact, so each lane is a + b or a - b, rounded once.
template <int kEnd, int kStride = 1, int kVectors>
QK_INLINE void butterflies_in_lanes(F (&v)[kVectors]) {
  if constexpr (kStride < kEnd) {
    const F signs = (lane_numbers() & kStride) != 0 ? splat<F>(-1.0f) : splat<F>(1.0f);
    QK_UNROLL
    for (F& own : v) {
      const F partners = shuffle<butterfly_partner<kStride>>(own, own, std::make_index_sequence<kLanes>{});
      own = in_order(multiply_add(own, signs, partners));
    }
    butterflies_in_lanes<kEnd, 2 * kStride>(v);
  }
}

// Strides of 1, 2, 4 and so on vectors, below kEnd.
template <int kEnd, int kVectors>
QK_INLINE void butterflies_between(F (&v)[kVectors]) {
  QK_UNROLL
  for (int stride = 1; stride < kEnd; stride *= 2) {
    QK_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      if (j & stride) continue;
      const F a = v[j], b = v[j + stride];
      v[j] = in_order(a + b), v[j + stride] = in_order(a - b);
    }
  }
}

// Values go through the registers eight vectors at a time. A longer run then takes a second pass, over
// vectors that are eight apart.
template <int kSize, DType kDtype>
void rotate(const uint8_t* x, int64_t count, float* out) {
  constexpr int kHeld = 8, kNear = std::clamp(kSize / kLanes, 1, kHeld), kStep = kHeld * kLanes;
  constexpr int kFar = std::max(kSize / kStep, 1);
  constexpr float kFactor = rotation_factor(kSize);
  int64_t i = 0;
  const auto first_pass = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(vectors)::value;
    for (; i + (kVectors - 1) * kLanes < count; i += kVectors * kLanes) {
      F v[kVectors];
      QK_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const uint8_t* from = x + (i + j * kLanes) * size_of(kDtype);
        if (j * kLanes * size_of(kDtype) % 64 == 0) prefetch(from, kPrefetchBytes);
        v[j] = load_values(from, kDtype);
      }
      butterflies_in_lanes<std::min(kSize, kLanes)>(v);
      butterflies_between<kNear>(v);
      QK_UNROLL
      for (int j = 0; j < kVectors; ++j) store(out + i + j * kLanes, kFar == 1 ? v[j] * kFactor : v[j]);
    }
  };
  first_pass(std::integral_constant<int, kHeld>{});
  if constexpr (kNear < kHeld) first_pass(std::integral_constant<int, kNear>{});
  for (int64_t run = 0; kFar > 1 && run < count; run += kSize) {
    for (float* p = out + run; p < out + run + kStep; p += kLanes) {
      F v[kFar];
      QK_UNROLL
      for (int j = 0; j < kFar; ++j) v[j] = load<F>(p + j * kStep);
      butterflies_between<kFar>(v);
      QK_UNROLL
      for (int j = 0; j < kFar; ++j) store(p + j * kStep, v[j] * kFactor);
    }
  }
}

// `x` has whole vectors, and may be `out` itself.
template <int kSize = kLargestRotation>
void rotate(Dense x, int64_t count, int32_t size, float* out) {
  if constexpr (kSize > 1) {
    if (size != kSize) return rotate<kSize / 2>(x, count, size, out);
  }
  with_dtype(x.dtype, [&](auto dtype) { rotate<kSize, dtype()>(offset(x.data, 0), count, out); });
}

class HadamardPlan {
 public:
  HadamardPlan(const Hadamard& problem, const Device& device, Arena& arena)
      : problem_(problem),
        device_(device),
        tasks_(ceil_div(problem.count, kTaskValues)),
        workers_(workers_for(device, problem.count, tasks_)),
        values_(arena.take<float>(workers_, kTaskValues)) {}

  void run() const {
    const Dense x = problem_.x;
    parallel_for(
        device_, workers_, tasks_, grain_for(kTaskValues), [&](int64_t worker, int64_t begin, int64_t end) {
          for (int64_t first = begin * kTaskValues; first < end * kTaskValues; first += kTaskValues) {
            const int64_t count = std::min(kTaskValues, problem_.count - first);

            const bool direct = is_buffer(x.dtype, count);
            float* out = direct ? static_cast<float*>(problem_.out) + first : values_[worker];
            rotate(whole_vectors(x, first, count, out), count, problem_.size, out);
            if (!direct) write_row(out, count, problem_.out, x.dtype, first);
          }
        });
  }

 private:
  static constexpr int64_t kTaskValues = kLargestRotation;

  const Hadamard& problem_;
  const Device& device_;
  const int64_t tasks_, workers_;
  const PerWorker<float> values_;
};

}  // namespace
}  // namespace qk::cpu
