// The nearest value of an element, with the element's kind fixed at compile time.
#pragma once

#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

// Calls `use` with a function from (value / scale, zero point) to the nearest code less the zero point.
template <class Use>
void with_nearest(const Element& e, Use use) {
  if (e.kind == ElementKind::integer) return use([e](F x, F zero) { return round_integer(x, zero, e); });
  if (e.kind == ElementKind::floating) return use([e](F x, F) { return round_float(x, e); });
  constexpr Codebook book = nf4_codebook();
  const Table values = load<Table>(book.value), upper = load<Table>(book.upper);
  use([&](F x, F) { return lookup(values, encode_codebook(x, [&](I at) { return lookup(upper, at); })); });
}

}  // namespace
}  // namespace qk::cpu
