// The inner loops of rounding weights with more care than to nearest.
#pragma once

#include "problems/operands.h"

namespace qk {

// For each block, the scale and zero point with the least sum of importance[k] * (w - rounded w)^2, among
// some dozens around those of a plain cast. The plain ones win a tie. An integer narrower than 8 bits, under
// a ratio and without a zero point, may get a negative scale, which gives its extra code to the larger side.
// Neither axis is empty.
struct ScaleSearch {
  Dense w;
  Layout layout;
  const float* importance;  // [cols]
  float global_scale;       // Under two-level scales.
  int32_t* stored;          // [blocks]: each scale's bits, in the low ones.
  float* multiplier;        // [blocks]
  int8_t* zero_point;       // [blocks], all 0 if the layout has none.
};

// Rounds a few columns of a weight in turn, each after taking up the errors of those before it:
//   out[i] = round(target[i] + sum over j < i of coupling[i, j] * (base[j] - out[j]))
// where `round` gives the nearest value of (code - zero_point[i]) * multiplier[i]. The weight is transposed,
// so every array but `coupling` is [cols, rows]. Neither is 0.
struct ColumnRounding {
  Element element;
  int64_t cols, rows;
  const float *target, *base, *multiplier;
  const float* zero_point;  // Null if there are none.
  const float* coupling;    // [cols, cols]
  float* out;
};

}  // namespace qk
