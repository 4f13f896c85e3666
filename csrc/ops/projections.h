// The linear layers of a decoder block, as its operators take them, and the running of those that read one
// input.
#pragma once

#include "ops/operand.h"

namespace qk::ops {

// What `linear` takes, beside x.
struct Projection {
  Quantized w;
  Dense bias;
  bool quantizes_input;
  Cast input;  // Still without x. Its transforms apply even if nothing is quantized.

  int64_t outputs() const { return w.layout.rows; }
};

// Hands out layers in order. Each has an int64 row of `options`, and takes from `tensors` its weight's parts
// and then its extras.
class ProjectionReader {
 public:
  ProjectionReader(Call& call, const TensorList& tensors, const std::vector<Text>& formats,
                   const Tensor& options, int64_t layers);

  // The next layer, for an input of [rows, cols].
  Projection next(const char* name, int64_t rows, int64_t cols);

  // Of the codes handed out so far.
  int64_t bytes() const { return bytes_; }

 private:
  enum Extras : int64_t { kBias = 1, kScale = 2, kZeroPoint = 4, kSmooth = 8 };

  struct Options {
    int64_t weight, input;  // Places among the formats. A float input has -1.
    int64_t extras, rotate;
  };

  const Format& format_at(int64_t place) const;
  const Tensor* take(const char* name, size_t count);

  Call& call_;
  const TensorList& tensors_;
  std::vector<Format> formats_;
  const Options* options_;
  size_t taken_ = 0;
  int64_t bytes_ = 0;
};

struct Projected {
  const Projection& layer;
  void* out;  // In x's dtype.
};

// Runs the layers on x side by side. Neighbours that prepare x alike share that work.
void project(Call& call, Dense x, int64_t weight_traffic, std::initializer_list<Projected> layers);

}  // namespace qk::ops
