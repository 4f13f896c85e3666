// Norms and gated activations of one row, into an fp32 buffer.
#pragma once

#include "cpu/activation.h"
#include "cpu/stream.h"

namespace qk::cpu {
namespace {

class RowEvaluator {
 public:
  RowEvaluator(const RowFunction& function, Dense x, int64_t cols, int64_t workers, Arena& arena)
      : function_(function), x_(x), cols_(cols), values_(arena.take<float>(workers, cols)) {
    if (function.residual) second_ = arena.take<float>(workers, cols);
    if (function.weight.data) weight_ = arena.take<float>(cols);
    if (function.bias.data) bias_ = arena.take<float>(cols);
  }

  // Call once, before any row.
  void begin() const {
    if (weight_) read_row(function_.weight, 0, cols_, weight_);
    if (bias_) read_row(function_.bias, 0, cols_, bias_);
  }

  // The worker's buffer, holding the function of the row and then zeros to the end of a vector. This updates
  // the residual, so call it once for each row.
  float* evaluate(int64_t worker, int64_t row) const {
    float* out = values_[worker];
    if (function_.kind == RowFunction::Kind::glu) {
      gate(row, out);
    } else {
      if (function_.residual) add_residual(row, second_[worker], out);
      with_dtype(x_.dtype, [&](auto dtype) { normalize<dtype()>(row, out); });
    }
    const int64_t whole = cols_ / kLanes * kLanes;
    if (whole < cols_) store(out + whole, first_lanes(load<F>(out + whole), cols_ - whole));
    return out;
  }

 private:
  void gate(int64_t row, float* out) const {
    with_dtype(x_.dtype, [&](auto dtype) {
      if (function_.activation == Activation::silu) return gate<dtype(), Activation::silu>(row, out);
      if (function_.activation == Activation::gelu) return gate<dtype(), Activation::gelu>(row, out);
      gate<dtype(), Activation::relu>(row, out);
    });
  }

  template <DType kDtype, Activation kActivation>
  __attribute__((noinline)) void gate(int64_t row, float* out) const {
    const Dense x{x_.data, kDtype}, up{function_.up, kDtype};
    int64_t i = row * cols_;
    const int64_t end = i + cols_;
    for (; i + kLanes <= end; i += kLanes, out += kLanes)
      store(out, activate(read_vector(x, i, i + kLanes), kActivation) * read_vector(up, i, i + kLanes));
    if (i < end) store(out, activate(read_vector(x, i, end), kActivation) * read_vector(up, i, end));
  }

  // `buffer` and `sum` are working space.
  void add_residual(int64_t row, float* buffer, float* sum) const {
    const Dense residual{function_.residual, x_.dtype};
    const int64_t cols = cols_, size = size_of(x_.dtype);
    const float *x = view_row(x_, row * cols, cols, sum), *old = view_row(residual, row * cols, cols, buffer);
    for (int64_t i = 0; i < cols; i += kLanes) {
      prefetch(residual.data, ((row + 1) * cols + i) * size);
      store(sum + i, load<F>(x + i) + load<F>(old + i));
    }
    write_row(sum, cols, function_.residual, x_.dtype, row * cols);
  }

  struct Moments {
    float mean, mean_square;
  };

  // Of a row's differences from `pivot`. Four sums of each hide the latency of an add.
  template <DType kDtype>
  QK_INLINE Moments moments(const uint8_t* x, float pivot) const {
    constexpr int64_t kSize = size_of(kDtype);
    const int64_t cols = cols_;
    F sums[4] = {}, squares[4] = {};
    const auto add = [&](int j, F difference) {
      sums[j] += difference;
      squares[j] = multiply_add(difference, difference, squares[j]);
    };
    int64_t i = 0;
    for (; i + 4 * kLanes <= cols; i += 4 * kLanes) {
      QK_UNROLL
      for (int j = 0; j < 4; ++j) add(j, load_values(x + (i + j * kLanes) * kSize, kDtype) - pivot);
    }
    for (; i < cols; i += kLanes) add(0, first_lanes(read_vector({x, kDtype}, i, cols) - pivot, cols - i));
    const auto mean = [cols](const F* parts) {
      return reduce<Sum>((parts[0] + parts[1]) + (parts[2] + parts[3])) / static_cast<float>(cols);
    };
    return {mean(sums), mean(squares)};
  }

  // Of x's row, or of the residual's as rounded to its dtype.
  template <DType kDtype>
  __attribute__((noinline)) void normalize(int64_t row, float* out) const {
    constexpr int64_t kSize = size_of(kDtype);
    const int64_t cols = cols_;
    const uint8_t* x = offset(function_.residual ? function_.residual : x_.data, row * cols * kSize);
    const Moments about = moments<kDtype>(x, 0);
    float center = 0, variance = about.mean_square;
    if (function_.kind == RowFunction::Kind::layer_norm) {
      center = about.mean;
      variance -= center * center;
      // That difference cancels if the mean is the larger part, which takes a second pass.
      if (!(center * center <= variance) || variance > kFloatMax)
        variance = moments<kDtype>(x, center).mean_square;
    }
    const float factor = 1.0f / std::sqrt(variance + function_.eps);
    const float *weight = weight_, *bias = bias_;
    const auto write = [&](int64_t i, F v) {
      v = (v - center) * factor;
      if (weight && bias) return store(out + i, multiply_add(v, load<F>(weight + i), load<F>(bias + i)));
      store(out + i, weight ? v * load<F>(weight + i) : bias ? v + load<F>(bias + i) : v);
    };
    // Half of the next row is fetched here, and the rest while this one is encoded.
    const uint8_t* next = offset(x_.data, (row + 1) * cols * kSize);
    int64_t i = 0;
    for (; i + kLanes <= cols; i += kLanes) {
      prefetch(next, i * kSize / 2);
      write(i, load_values(x + i * kSize, kDtype));
    }
    if (i < cols) write(i, load_some(x + i * kSize, kDtype, cols - i));
  }

  RowFunction function_;
  Dense x_;
  int64_t cols_;
  PerWorker<float> values_, second_;
  float* weight_ = nullptr;
  float* bias_ = nullptr;
};

}  // namespace
}  // namespace qk::cpu
