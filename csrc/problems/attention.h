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
  // Unless it is 0, `quantized` is the first head alone, and every part of the next lies this much further
  // on.
  int64_t head_bytes = 0;

  QK_INLINE Page of_head(int64_t batch_and_head) const {
    if (head_bytes == 0) return *this;
    Page page = *this;
    const int64_t shift = batch_and_head * head_bytes;
    page.quantized.data += shift;
    page.quantized.scale = static_cast<const uint8_t*>(quantized.scale) + shift;
    if (quantized.zero_point) page.quantized.zero_point += shift;
    return page;
  }
};

// Keys [key, key + count), which lie in one page from `token` on.
struct KeyRun {
  int64_t page, token, key, count;
};

// Covers `keys` tokens of the pages, from `start` on, with runs of at most `longest`.
template <class Use>
inline void for_each_run(const Page* pages, int64_t start, int64_t keys, int64_t longest, Use use) {
  for (int64_t page = 0, token = start, key = 0; key < keys; token -= pages[page++].tokens) {
    while (token < pages[page].tokens && key < keys) {
      const int64_t count = min_of(longest, min_of(pages[page].tokens - token, keys - key));
      use(KeyRun{page, token, key, count});
      token += count, key += count;
    }
  }
}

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
  // [pages], on the host. Page i has as many tokens in both. Several pages share one dtype, or one format in
  // which each token has its own scales.
  const Page *k, *v;
  int64_t pages;
  int64_t start;  // The first key's place among the pages' tokens. No token outside the keys is read.
  Mask mask;
  bool causal;  // Query i sees the keys up to keys - queries + i.
  float scale;
  void* out;  // [batch, queries, heads, value_dim], in q's dtype.
};

// How many keys, from the first, a query may see. It can be negative.
QK_INLINE int64_t visible_keys(const Attention& p, int64_t query) {
  return p.causal ? p.keys - p.queries + query + 1 : p.keys;
}

// The queries that read one head of keys are its rows: token by token, and within a token head by head.
QK_INLINE int64_t rows_per_head(const Attention& p) { return p.heads / p.kv_heads * p.queries; }

struct QueryRow {
  int64_t batch, head, query;

  QK_INLINE QueryRow(const Attention& p, int64_t batch_and_kv_head, int64_t row) {
    const int64_t group = p.heads / p.kv_heads;
    batch = batch_and_kv_head / p.kv_heads;
    head = batch_and_kv_head % p.kv_heads * group + row % group;
    query = row / group;
  }

  // Its row of the output.
  QK_INLINE int64_t output(const Attention& p) const { return (batch * p.queries + query) * p.heads + head; }
};

// Copies `rows` runs of `bytes`, into a page or out of one. Never empty.
struct CopyRows {
  int64_t rows, bytes;
  const uint8_t* from;
  int64_t from_step;
  uint8_t* to;
  int64_t to_step;
};

}  // namespace qk
