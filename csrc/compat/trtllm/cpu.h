// TensorRT-LLM's activation kernels. compat/trtllm/problems.h has the arithmetic.
#pragma once

#include "compat/trtllm/problems.h"
#include "cpu/cast/row_function.h"
#include "cpu/runtime/elementwise.h"

namespace qk::cpu {
namespace {

void multiply_to_int8(const trtllm::TensorCast p, int64_t i, int64_t end) {
  const float multiplier = *p.scale;
  for (; i < end; i += kLanes) {
    uint8_t codes[kLanes];
    store_u8(codes, trtllm::encode(read_vector(p.x, i, end), multiplier));
    copy_up_to<kLanes>(p.data + i, codes, end - i);
  }
}

class RowCastPlan {
 public:
  RowCastPlan(const trtllm::RowCast& problem, const Device& device, Arena& arena)
      : problem_(problem),
        device_(device),
        workers_(workers_for(device, problem.rows * problem.cols, problem.rows)) {
    if (problem.has_norm) {
      norm_.emplace(problem.norm, problem.x, problem.cols, workers_, arena);
    } else {
      values_ = arena.take<float>(workers_, problem.cols);
    }
  }

  void run() const {
    if (norm_) norm_->begin();
    parallel_for(device_, workers_, problem_.rows, grain_for(problem_.cols),
                 [&](int64_t worker, int64_t begin, int64_t end) {
                   for (int64_t row = begin; row < end; ++row) quantize_row(worker, row);
                 });
  }

 private:
  void quantize_row(int64_t worker, int64_t row) const {
    const trtllm::RowCast p = problem_;
    float* values = norm_ ? norm_->evaluate(worker, row).values : values_[worker];
    const Dense source =
        norm_ ? Dense{values} : Dense{offset(p.x.data, row * p.cols * size_of(p.x.dtype)), p.x.dtype};
    const bool needs_rounding = p.has_norm || p.limits;
    I amax{};
    F sum{};
    for (int64_t i = 0; i < p.cols; i += kLanes) {
      F v = read_vector(source, i, p.cols);
      // Rounding keeps order, so rounding last is the same as rounding the limits and the value first.
      if (p.limits)
        v = first_lanes(clamp(v, p.limits[0], p.limits[1]), std::min<int64_t>(p.cols - i, kLanes));
      if (needs_rounding) v = rounded_to(p.x.dtype, v);
      store(values + i, v);
      amax = max_of(amax, magnitude_bits(v));
      sum += v;
    }
    const float multiplier = trtllm::finish_row(p, row, reduce<Max>(amax), reduce<Sum>(sum), true);
    multiply_to_int8({Dense{values}, p.cols, &multiplier, p.data + row * p.cols}, 0, p.cols);
  }

  const trtllm::RowCast& problem_;
  const Device& device_;
  const int64_t workers_;
  std::optional<RowEvaluator> norm_;
  PerWorker<float> values_;
};

}  // namespace
}  // namespace qk::cpu
