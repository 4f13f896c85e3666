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

// Hands out layers in order. Each takes from the lists:
//   formats   its weight's key, then its input's or "";
//   options   the Extras that it has, then the size of its rotation;
//   tensors   its weight's parts, then those extras in their order.
class ProjectionReader {
 public:
  enum Extras : int64_t { kBias = 1, kScale = 2, kZeroPoint = 4, kSmooth = 8 };

  ProjectionReader(Call& call, const TensorList& tensors, const std::vector<Text>& formats,
                   const Shape& options, size_t layers);

  // The next layer, for an input of [rows, cols].
  Projection next(const char* name, int64_t rows, int64_t cols);

 private:
  const Tensor& next_tensor(const char* name);

  Call& call_;
  const TensorList& tensors_;
  const std::vector<Text>& formats_;
  const Shape& options_;
  size_t layer_ = 0, tensor_ = 0;
};

struct Projected {
  const Projection& layer;
  void* out;  // In x's dtype.
};

// Runs the layers on x side by side. Neighbours that prepare x alike share that work.
void project(Call& call, Dense x, std::initializer_list<Projected> layers);

}  // namespace qk::ops
