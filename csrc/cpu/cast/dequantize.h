// out = (code - zero point) * scale, a span of a row at a time: for every row, or for those that ids pick.
#pragma once

#include "cpu/cast/decode.h"

namespace qk::cpu {
namespace {

class DequantizePlan {
 public:
  DequantizePlan(const Embedding& problem, const Device& device, Arena& arena)
      : problem_(problem),
        device_(device),
        cols_(std::min(kSpan, problem.q.layout.cols)),
        spans_(ceil_div(problem.q.layout.cols, kSpan)),
        workers_(workers_for(device, problem.count * problem.q.layout.cols, problem.count * spans_)),
        scales_(problem.q.layout, cols_, workers_, arena),
        values_(arena.take<float>(workers_, cols_)) {}

  DequantizePlan(const Dequantize& problem, const Device& device, Arena& arena)
      : DequantizePlan(every_row(problem), device, arena) {}

  void run() const {
    const Reader reader(problem_.q);
    const Layout& layout = reader.q.layout;
    const DType dtype = problem_.out_dtype;
    const auto write = [&](int64_t worker, int64_t out_row, int64_t col) {
      const int64_t row = problem_.ids ? problem_.id(out_row) : out_row, first = out_row * layout.cols + col;
      const Span span(layout, col, std::min(kSpan, layout.cols - col));
      const bool direct = is_buffer(dtype, span.count);
      float* values = direct ? static_cast<float*>(problem_.out) + first : values_[worker];
      if (0 <= row && row < layout.rows) {
        reader.read(row, span, finite_max(dtype), scales_[worker], values, kSpan);
      } else {
        std::fill_n(values, round_up(span.count, kLanes), nan_of<float>());
      }
      if (!direct) write_row(values, span.count, problem_.out, dtype, first);
    };
    parallel_for(device_, workers_, problem_.count * spans_, grain_for(cols_),
                 [&](int64_t worker, int64_t begin, int64_t end) {
                   for (int64_t task = begin; task < end; ++task)
                     write(worker, task / spans_, task % spans_ * kSpan);
                 });
  }

 private:
  static constexpr int64_t kSpan = 2048;

  static Embedding every_row(Dequantize problem) {
    problem.q.layout = flattened(problem.q.layout);
    return {problem.q, nullptr, false, problem.q.layout.rows, problem.out, problem.out_dtype};
  }

  const Embedding problem_;
  const Device& device_;
  const int64_t cols_, spans_, workers_;
  const ScaleBuffers scales_;
  const PerWorker<float> values_;
};

}  // namespace
}  // namespace qk::cpu
