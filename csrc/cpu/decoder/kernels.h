// The steps between a decoder block's products, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/cast/hadamard.h"
#include "cpu/runtime/kernel.h"
#include "cpu/simd/activation.h"
#include "problems/decoder.h"

namespace qk::cpu {
namespace {

QK_INLINE F rounded(F values, DType dtype) {
  if (dtype == DType::float32) return values;
  if (dtype == DType::bfloat16) return F(U(encode_bfloat(values)) << 16);
  uint8_t halves[2 * kLanes];
  store_half(halves, values);
  return load_half(halves);
}

// Sets each vector of `row` to `change(vector, column)`.
template <class Change>
QK_INLINE void update(float* row, int64_t count, Change change) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, change(load<F>(row + i), i));
}

// `row` ends in zeros. `spare` is as long.
void normalise(float* row, int64_t count, const RmsNorm& norm, DType dtype, float* spare) {
  F squares[2] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    squares[0] = multiply_add(load<F>(row + i), load<F>(row + i), squares[0]);
    std::swap(squares[0], squares[1]);
  }
  const float factor = 1 / std::sqrt(reduce<Sum>(squares[0] + squares[1]) / count + norm.eps);
  const float* weight = view_row({norm.weight, dtype}, 0, count, spare);
  update(row, count,
         [=](F x, int64_t i) { return rounded(rounded(x * factor, dtype) * load<F>(weight + i), dtype); });
}

// A step gives its numbers of `rows` and `cols`, and `run(row, a, b, c)` does one row with three buffers.
template <class Problem, class Step>
class RowsPlan {
 public:
  RowsPlan(const Problem& problem, const Device& device, Arena& arena)
      : step_{problem},
        device_(device),
        workers_(workers_for(device, step_.rows() * step_.cols(), step_.rows())),
        stride_(round_up(step_.cols(), kLanes) + kLanes),
        buffers_(arena.take<float>(workers_, 3 * stride_)) {}

  void run() const {
    parallel_for(device_, workers_, step_.rows(), grain_for(step_.cols()),
                 [&](int64_t worker, int64_t begin, int64_t end) {
                   float* const a = buffers_[worker];
                   for (int64_t row = begin; row < end; ++row)
                     step_.run(row, a, a + stride_, a + 2 * stride_);
                 });
  }

 private:
  const Step step_;
  const Device& device_;
  const int64_t workers_, stride_;
  const PerWorker<float> buffers_;
};

struct AddNormStep {
  const AddNorm& p;

  int64_t rows() const { return p.rows; }
  int64_t cols() const { return p.cols; }

  void run(int64_t row, float* x, float* spare, float*) const {
    const int64_t first = row * p.cols;
    const DType dtype = p.dtype;
    read_row({p.x, dtype}, first, p.cols, x);
    if (p.addend) {
      const float* addend = view_row({p.addend, dtype}, first, p.cols, spare);
      update(x, p.cols, [=](F value, int64_t i) { return rounded(value + load<F>(addend + i), dtype); });
      write_row(x, p.cols, p.sum, dtype, first);
    }
    if (!p.norm.weight) return;
    normalise(x, p.cols, p.norm, dtype, spare);
    write_row(x, p.cols, p.out, dtype, first);
  }
};

// A row is one head of one token.
struct RotaryStep {
  const Rotary& p;

  int64_t rows() const { return p.batch * p.tokens * p.heads; }
  int64_t cols() const { return p.dim; }

  void run(int64_t row, float* x, float* partners, float* spare) const {
    const int64_t head = row % p.heads, token = row / p.heads % p.tokens, batch = row / p.heads / p.tokens;
    const DType dtype = p.dtype;
    read_row({p.x, dtype}, row * p.dim, p.dim, x);
    if (p.norm.weight) normalise(x, p.dim, p.norm, dtype, spare);
    if (p.cos) {
      const int64_t half = p.dim / 2, angles = batch * p.angle_batch_stride + token * p.dim;
      for (int64_t i = 0; i < half; i += kLanes) store(partners + i, -load<F>(x + half + i));
      for (int64_t i = 0; i < half; i += kLanes) store(partners + half + i, load<F>(x + i));
      const float* cos = view_row({p.cos, dtype}, angles, p.dim, spare);
      update(x, p.dim, [=](F value, int64_t i) { return rounded(value * load<F>(cos + i), dtype); });
      const float* sin = view_row({p.sin, dtype}, angles, p.dim, spare);
      update(x, p.dim, [=](F value, int64_t i) {
        return value + rounded(load<F>(partners + i) * load<F>(sin + i), dtype);
      });
    }
    write_row(x, p.dim, p.out, dtype, p.out_strides(batch, head, token));
  }
};

struct GateStep {
  const Gate& p;

  int64_t rows() const { return ceil_div(p.count, cols()); }
  int64_t cols() const { return 512; }

  void run(int64_t row, float* gate, float* spare, float*) const {
    const int64_t first = row * cols(), count = std::min(cols(), p.count - first);
    const DType dtype = p.dtype;
    const Activation activation = p.activation;
    read_row({p.gate, dtype}, first, count, gate);
    const float* up = view_row({p.up, dtype}, first, count, spare);
    update(gate, count,
           [=](F x, int64_t i) { return rounded(activate(x, activation), dtype) * load<F>(up + i); });
    write_row(gate, count, p.gate, dtype, first);
  }
};

struct TransformStep {
  const Transform& p;

  int64_t rows() const { return p.rows; }
  int64_t cols() const { return p.cols; }

  void run(int64_t row, float* x, float* spare, float*) const {
    read_row(p.x, row * p.cols, p.cols, x);
    if (p.smooth) {
      const float* smooth = view_row({p.smooth}, 0, p.cols, spare);
      update(x, p.cols, [=](F value, int64_t i) { return value / load<F>(smooth + i); });
    }
    if (p.rotate > 1) rotate({x}, p.cols, p.rotate, x);
    write_row(x, p.cols, p.out, DType::float32, row * p.cols);
  }
};

}  // namespace

QK_REGISTER_PLAN(AddNorm, RowsPlan<AddNorm, AddNormStep>);
QK_REGISTER_PLAN(Rotary, RowsPlan<Rotary, RotaryStep>);
QK_REGISTER_PLAN(Gate, RowsPlan<Gate, GateStep>);
QK_REGISTER_PLAN(Transform, RowsPlan<Transform, TransformStep>);

}  // namespace qk::cpu
