// Activations on vectors.
#pragma once

#include "cpu/simd/vector.h"
#include "problems/operands.h"

namespace qk::cpu {
namespace {

// e^x to about two ulps. It is Inf from 88.4 up, and never below e^-87, which no sum with 1 can tell from 0.
QK_INLINE F exponential(F x) {
  x = clamp(x, -87.0f, 89.0f);
  const F anchored = multiply_add(x, splat<F>(1.44269504f), splat<F>(kIntegerAnchor + 127));
  const F n = anchored - (kIntegerAnchor + 127);
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const F r = multiply_add(n, splat<F>(-1.42860677e-6f), multiply_add(n, splat<F>(-0.693145752f), x));
  F series = splat<F>(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, splat<F>(term));
  return series * F(U(anchored) << 23);
}

QK_INLINE F activate(F y, Activation activation) {
  if (activation == Activation::none) return y;
  if (activation == Activation::relu) return y < 0.0f ? F{} : y;
  // The tanh form of gelu is y * sigmoid(sqrt(8 / pi) * (y + 0.044715 y^3)).
  const F z = activation == Activation::silu
                  ? -y
                  : y * multiply_add(y * y, splat<F>(-0.0713548163f), splat<F>(-1.59576912f));
  return y / (1.0f + exponential(z));
}

}  // namespace
}  // namespace qk::cpu
