// A norm or gated activation, quantized from the buffer that it was computed in.
//
// Where a scale depends on other rows, the function's values go through scratch and an ordinary cast instead.
#pragma once

#include "cpu/cast/cast.h"
#include "cpu/cast/row_function.h"

namespace qk::cpu {
namespace {

class FusedCastPlan {
 public:
  FusedCastPlan(const FusedCast& problem, const Device& device, Arena& arena)
      : device_(device),
        layout_(problem.cast.layout),
        is_static_(Caster::has_static_scales(problem.cast)),
        is_approximate_(problem.function.activation != Activation::relu),
        workers_(workers_for(device, layout_.rows * layout_.cols, layout_.rows)),
        rows_(problem.function, problem.cast.x, layout_.cols, workers_, arena) {
    if (is_static_ || (layout_.block_rows == 1 && !Caster::needs_tensor_amax(problem.cast))) {
      caster_.emplace(problem.cast, workers_, layout_.cols, false, arena);
    } else {
      Cast cast = problem.cast;
      cast.x = {values_ = arena.take<float>(layout_.rows * layout_.cols), DType::float32};
      second_pass_.emplace(cast, device, arena);
    }
  }

  void run() {
    rows_.begin();
    if (caster_) caster_->begin(0);
    parallel_for(device_, workers_, layout_.rows, grain_for(layout_.cols),
                 [&](int64_t worker, int64_t begin, int64_t end) {
                   for (int64_t row = begin; row < end; ++row) {
                     const auto [values, largest] = rows_.evaluate(worker, row);
                     if (caster_) {
                       quantize_row(worker, row, values, largest);
                     } else {
                       memcpy(values_ + row * layout_.cols, values, layout_.cols * sizeof(float));
                     }
                   }
                 });
    caster_ ? caster_->finish() : second_pass_->run();
  }

 private:
  void quantize_row(int64_t worker, int64_t row, const float* values, int32_t largest) const {
    const Span span(layout_, 0, layout_.cols);
    if (is_static_) {
      caster_->use_stored_scales(worker, row, span);
    } else {
      const Maxima maxima = caster_->cleared_maxima(worker, span);
      // A NaN may have to be skipped.
      if (span.blocks == 1 && largest <= kInfBits && !maxima.below) {
        store(maxima.largest, splat<I>(largest));
      } else {
        caster_->raise_maxima({values}, span, maxima);
      }
      caster_->use_maxima(worker, row, span);
    }
    caster_->write(worker, {values}, row, span, layout_.cols, is_approximate_);
  }

  const Device& device_;
  const Layout layout_;
  const bool is_static_;
  const bool is_approximate_;  // Whether the function already differs in its last bits between backends.
  const int64_t workers_;
  const RowEvaluator rows_;
  std::optional<Caster> caster_;
  float* values_ = nullptr;
  std::optional<CastPlan> second_pass_;
};

}  // namespace
}  // namespace qk::cpu
