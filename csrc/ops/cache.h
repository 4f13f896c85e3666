// One layer's quantized keys and values, in pages. Only cache.cpp knows what is where in a page.
//
// A page is one uint8 tensor, since a long cache has dozens and each costs a call time. It is [batch, heads,
// tokens, bytes for a token], with a multiple of 16 tokens. A head's bytes hold its keys' codes, its values'
// codes, and then in the same way their scales and any zero points.
#pragma once

#include "ops/call.h"

namespace qk::ops {

class CachePages {
 public:
  enum Side { kKeys, kValues };

  // There is at least one page. Each token has scales of its own.
  CachePages(Call& call, const Tensor* pages, size_t count, const Format& format, int64_t dim,
             int64_t value_dim);

  // Refuses tokens that are not all in the pages. The other methods trust theirs.
  void check_tokens(int64_t first, int64_t count) const;

  // Quantizes `x`, which is [batch, heads, count, dim], into the tokens from `first` on.
  void write(Side side, Dense x, int64_t first, int64_t count) const;
  // The reverse.
  void read(Side side, void* out, DType dtype, int64_t first, int64_t count) const;
  // Makes those tokens a problem's keys and values, for as long as this lives.
  void attach(Attention& p, int64_t first, int64_t count) const;

  int64_t batch, heads, room = 0;

 private:
  // Memory for `count` tokens of every head, as one matrix.
  Cast temporary_matrix(Side side, int64_t count) const;
  void copy(Side side, const Cast& matrix, int64_t first, int64_t count, bool to_pages) const;

  Call& call_;
  const Format format_;
  std::vector<Page> pages_[2];
};

}  // namespace qk::ops
