// The steps between the products of a decoder block. Only the CPU has them.
//
// Each rounds to its dtype wherever transformers' own code does, so that fusing a block changes its result
// as little as it can. None is empty, and all of a problem's arrays but `smooth` have its dtype.
#pragma once

#include "problems/attention.h"

namespace qk {

// out = x / sqrt(mean(x^2) + eps) * weight. Without a weight there is no norm.
struct RmsNorm {
  const void* weight = nullptr;
  float eps = 0;
};

// sum = x + addend if there is an addend, then out = norm(that) if there is a norm. `sum` may be x or addend.
struct AddNorm {
  DType dtype;
  int64_t rows, cols;
  const void *x, *addend;
  void* sum;
  RmsNorm norm;
  void* out;
};

// Normalises each head of x, turns its halves (a, b) into (a cos - b sin, b cos + a sin), and stores it.
struct Rotary {
  DType dtype;
  int64_t batch, tokens, heads, dim;  // Of x, in this order. `dim` is even.
  const void* x;
  RmsNorm norm;
  const void *cos, *sin;  // [batch, tokens, dim], or null to leave the head unturned.
  int64_t angle_batch_stride;
  void* out;
  Strides out_strides;
};

// gate = activation(gate) * up.
struct Gate {
  DType dtype;
  int64_t count;
  void* gate;
  const void* up;
  Activation activation;
};

// What a Cast does before it quantizes, for a layer whose input stays float.
struct Transform {
  int64_t rows, cols;
  Dense x;
  const float* smooth;  // May be null.
  int32_t rotate;
  float* out;
};

}  // namespace qk
