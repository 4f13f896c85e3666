// Norms and gated activations of one row, into an fp32 buffer.
#pragma once

#include "cpu/runtime/elementwise.h"
#include "cpu/simd/activation.h"

namespace qk::cpu {
namespace {

class RowEvaluator {
 public:
  RowEvaluator(const RowFunction& function, Dense x, int64_t cols, int64_t workers, Arena& arena)
      : function_(function), x_(x), cols_(cols), values_(arena.take<float>(workers, cols)) {
    if (function.residual) second_ = arena.take<float>(workers, cols);
    if (function.weight.data && !is_buffer(function.weight.dtype, cols))
      weight_copy_ = arena.take<float>(cols);
    if (function.bias.data && !is_buffer(function.bias.dtype, cols)) bias_copy_ = arena.take<float>(cols);
  }

  // Call once, before any row.
  void begin() const {
    if (weight_copy_) read_row(function_.weight, 0, cols_, weight_copy_);
    if (bias_copy_) read_row(function_.bias, 0, cols_, bias_copy_);
  }

  struct Row {
    float* values;    // The worker's buffer: the function of the row, then zeros to the end of a vector.
    int32_t largest;  // Their greatest magnitude_bits().
  };

  // This updates the residual, so call it once for each row.
  Row evaluate(int64_t worker, int64_t row) const {
    float* out = values_[worker];
    if (function_.residual) add_residual(row, second_[worker], out);
    return {out, with_dtype(x_.dtype, [&](auto dtype) {
              if (function_.kind != RowFunction::Kind::glu) return normalize<dtype()>(row, out);
              if (function_.activation == Activation::silu) return gate<dtype(), Activation::silu>(row, out);
              if (function_.activation == Activation::gelu) return gate<dtype(), Activation::gelu>(row, out);
              return gate<dtype(), Activation::relu>(row, out);
            })};
  }

 private:
  // This and normalize() return Row::largest.
  template <DType kDtype, Activation kActivation>
  __attribute__((noinline)) int32_t gate(int64_t row, float* out) const {
    const Dense x{x_.data, kDtype}, up{function_.up, kDtype};
    I top{};
    const auto write = [&](int64_t i, int64_t end) {
      // Past the end, x and up are zeros, and so is this.
      const F v = activate(read_vector(x, i, end), kActivation) * read_vector(up, i, end);
      store(out, v);
      top = max_of(top, magnitude_bits(v));
    };
    int64_t i = row * cols_;
    const int64_t end = i + cols_;
    for (; i + kLanes <= end; i += kLanes, out += kLanes) write(i, i + kLanes);
    if (i < end) write(i, end);
    return reduce<Max>(top);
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

  // Of a row's differences from `pivot`. Several sums of each hide the latency of an add.
  template <DType kDtype>
  QK_INLINE Moments moments(const uint8_t* x, float pivot) const {
    constexpr int64_t kSize = size_of(kDtype);
    const int64_t cols = cols_;
    constexpr int kSums = kLanes == 8 ? 6 : 4;
    F sums[kSums] = {}, squares[kSums] = {};
    const auto add = [&](int j, F difference) {
      sums[j] += difference;
      squares[j] = multiply_add(difference, difference, squares[j]);
    };
    int64_t i = 0;
    for (; i + kSums * kLanes <= cols; i += kSums * kLanes) {
      QK_UNROLL
      for (int j = 0; j < kSums; ++j) add(j, load_values(x + (i + j * kLanes) * kSize, kDtype) - pivot);
    }
    for (; i < cols; i += kLanes) add(0, first_lanes(read_vector({x, kDtype}, i, cols) - pivot, cols - i));
    const auto mean = [cols](const F* parts) {
      F sum = parts[0] + parts[1];
      QK_UNROLL
      for (int j = 2; j < kSums; j += 2) sum += parts[j] + parts[j + 1];
      return reduce<Sum>(sum) / static_cast<float>(cols);
    };
    return {mean(sums), mean(squares)};
  }

  // Below this, squares that underflowed could have mattered.
  static constexpr float kLeastVariance = 0x1p-100f;

  // A row's values are (x - center) * factor, before the weight and bias.
  struct Standardizer {
    float center, factor;
    bool in_range;  // Otherwise the squares overflowed or underflowed, and the other two mean nothing.
  };

  template <DType kDtype>
  QK_INLINE Standardizer standardizer(const uint8_t* x) const {
    const Moments about = moments<kDtype>(x, 0);
    float center = 0, variance = about.mean_square;
    if (function_.kind == RowFunction::Kind::layer_norm) {
      center = about.mean;
      variance -= center * center;
      // That difference cancels if the mean is the larger part, which takes a second pass.
      if (!(center * center <= variance) || variance > kFloatMax)
        variance = moments<kDtype>(x, center).mean_square;
    }
    variance += function_.eps;
    return {center, 1.0f / std::sqrt(variance), variance >= kLeastVariance && variance <= kFloatMax};
  }

  // Standardizes the rare row whose squares do not fit fp32.
  __attribute__((noinline, cold)) void standardize_in_fp64(Dense x, float* out) const {
    read_row(x, 0, cols_, out);
    double center = 0, squares = 0;
    if (function_.kind == RowFunction::Kind::layer_norm) {
      for (int64_t i = 0; i < cols_; ++i) center += out[i];
      center /= cols_;
    }
    for (int64_t i = 0; i < cols_; ++i) squares += (out[i] - center) * (out[i] - center);
    const double factor = 1 / std::sqrt(squares / cols_ + function_.eps);
    for (int64_t i = 0; i < cols_; ++i) out[i] = static_cast<float>((out[i] - center) * factor);
  }

  template <DType kDtype>
  int32_t normalize(int64_t row, float* out) const {
    const float* weight = weight_copy_ ? weight_copy_ : static_cast<const float*>(function_.weight.data);
    const float* bias = bias_copy_ ? bias_copy_ : static_cast<const float*>(function_.bias.data);
    if (weight && bias) {
      return normalize<kDtype>(
          row, out, [=](int64_t i, F v) { return multiply_add(v, load<F>(weight + i), load<F>(bias + i)); });
    }
    if (weight) return normalize<kDtype>(row, out, [=](int64_t i, F v) { return v * load<F>(weight + i); });
    return normalize<kDtype>(row, out, [=](int64_t i, F v) { return bias ? v + load<F>(bias + i) : v; });
  }

  // Of x's row, or of the residual's as rounded to its dtype. `affine(i, v)` applies the weight and bias.
  template <DType kDtype, class Affine>
  __attribute__((noinline)) int32_t normalize(int64_t row, float* out, const Affine affine) const {
    constexpr int64_t kSize = size_of(kDtype);
    const int64_t cols = cols_, bytes = cols * kSize;
    const uint8_t* x = offset(function_.residual ? function_.residual : x_.data, row * bytes);
    const uint8_t* next = offset(x_.data, (row + 1) * bytes);
    const Standardizer s = standardizer<kDtype>(x);
    I top{};
    const auto finish = [&](int64_t i, int64_t count, F v) {
      v = affine(i, v);
      if (count < kLanes) v = first_lanes(v, count);
      store(out + i, v);
      top = max_of(top, magnitude_bits(v));
    };
    if (!s.in_range) {
      standardize_in_fp64({x, kDtype}, out);
      for (int64_t i = 0; i < cols; i += kLanes) finish(i, cols - i, load<F>(out + i));
      return reduce<Max>(top);
    }
    const auto write = [&](int64_t i, int64_t count) {
      const uint8_t* from = x + i * kSize;
      const F v = count == kLanes ? load_values(from, kDtype) : load_some(from, kDtype, count);
      finish(i, count, (v - s.center) * s.factor);
    };
    // Backwards, because a long row overflows L1: this starts where the last pass ended, and ends where the
    // next starts.
    int64_t i = cols / kLanes * kLanes;
    if (i < cols) write(i, cols - i);
    for (int64_t round = 0; i >= 8 * kLanes; ++round) {
      // A few lines from each quarter of the next row set the hardware's prefetcher going. More would hold up
      // this loop's own misses. A Zen 3 is quicker with none.
      if (kLanes != 8) prefetch(next, round % 4 * (bytes / 4) + round / 4 * 64);
      QK_UNROLL
      for (int j = 0; j < 8; ++j) write(i -= kLanes, kLanes);
    }
    while (i > 0) write(i -= kLanes, kLanes);
    return reduce<Max>(top);
  }

  RowFunction function_;
  Dense x_;
  int64_t cols_;
  PerWorker<float> values_, second_;
  float* weight_copy_ = nullptr;
  float* bias_copy_ = nullptr;
};

}  // namespace
}  // namespace qk::cpu
