// Attention over keys and values that may be quantized.
#pragma once

#include "problems/operands.h"

namespace qk {

// Of a [batch, heads, tokens, ...] array whose last axis is contiguous. They may be 0.
struct Strides {
  int64_t batch, head, token;

  QK_INLINE int64_t operator()(int64_t b, int64_t h, int64_t t) const {
    return b * batch + h * head + t * token;
  }
};

// Consecutive tokens of the keys or of the values. A cache grows by adding pages, so nothing is moved.
struct Page {
  int64_t tokens;
  bool is_quantized;
  Dense dense;
  Quantized quantized;  // With a row for each batch entry, head and token.
  Strides strides;      // In elements of `dense`, or in rows of `quantized`.
};

// [batch, heads, queries, keys]. Floats are added to the scores; a false keeps a key from a query.
struct Mask {
  const void* data = nullptr;  // Null if there is none.
  bool is_bool;
  DType dtype;
  Strides strides;
};

// out = softmax(scale * q @ k.T + mask) @ v, in fp32. A query that sees no key gives zeros. `keys` and `dim`
// may be 0, and no other size is.
struct Attention {
  int64_t batch, heads, queries, keys, dim, value_dim;
  int64_t kv_heads;  // Each serves heads / kv_heads consecutive heads.
  Dense q;
  Strides q_strides;
  const Page *k, *v;  // [pages], on the host. Page i has as many tokens in both.
  int64_t pages;
  int64_t start;  // The first key's place among the pages' tokens. No token outside the keys is read.
  Mask mask;
  bool causal;  // Query i sees the keys up to keys - queries + i.
  float scale;
  void* out;  // [batch, queries, heads, value_dim], in q's dtype.
};

}  // namespace qk
