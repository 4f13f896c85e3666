// What the operators that attend share, whether their keys are one tensor or a cache's pages.
#pragma once

#include "ops/call.h"

namespace qk::ops {

// A problem with q's sizes and values. q is [batch, heads, queries, dim].
Attention read_queries(Call& call, const Tensor& q);

// Completes a problem that has its keys and values, and runs it. Gives [batch, queries, heads, value_dim].
Tensor attend(Call& call, Attention p, const Tensor& q, const OptionalTensor& mask, bool causal,
              double scale);

}  // namespace qk::ops
