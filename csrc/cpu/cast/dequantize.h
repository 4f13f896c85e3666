// out = code * scale, a span of a row at a time.
#pragma once

#include "cpu/cast/decode.h"
#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

class DequantizePlan {
 public:
  DequantizePlan(const Dequantize& problem, const Device& device, Arena& arena)
      : problem_(problem), device_(device) {
    const Layout& layout = problem_.q.layout = flattened(problem.q.layout);
    spans_ = ceil_div(layout.cols, kSpan);
    workers_ = workers_for(device, layout.rows * layout.cols, layout.rows * spans_);
    const int64_t cols = std::min(kSpan, layout.cols);
    multipliers_ = arena.take<float>(workers_, scale_capacity(layout, cols));
    values_ = arena.take<float>(workers_, cols);
  }

  void run() const {
    const Reader reader(problem_.q);
    const Layout& layout = reader.q.layout;
    const DType dtype = problem_.out_dtype;
    parallel_for(device_, workers_, layout.rows * spans_, grain_for(std::min(kSpan, layout.cols)),
                 [&](int64_t worker, int64_t begin, int64_t end) {
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t row = task / spans_, col = task % spans_ * kSpan,
                                   first = row * layout.cols + col;
                     const Span span(layout, col, std::min(kSpan, layout.cols - col));
                     const bool direct = is_buffer(dtype, span.count);
                     float* values = direct ? static_cast<float*>(problem_.out) + first : values_[worker];
                     reader.read(row, span, finite_max(dtype), multipliers_[worker], values, kSpan);
                     if (!direct) write_row(values, span.count, problem_.out, dtype, first);
                   }
                 });
  }

 private:
  static constexpr int64_t kSpan = 2048;

  Dequantize problem_;
  const Device& device_;
  int64_t spans_, workers_;
  PerWorker<float> multipliers_, values_;
};

DequantizePlan plan(const Dequantize& problem, const Device& device, Arena& arena) {
  return {problem, device, arena};
}

}  // namespace
}  // namespace qk::cpu
