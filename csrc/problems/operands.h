// The values that problems are made of.
//
// A problem is a plain description of work, already validated, which csrc/ops hands to a backend. A backend
// has two overloads for each: `scratch_bytes(problem, device)`, and `run(problem, device, scratch)` with that
// many uninitialised bytes, aligned to 64. Matrices are contiguous and row-major, but a pointer is only as
// aligned as its element type. docs/formats.md gives the arithmetic.
#pragma once

#include "formats/format.h"

namespace qk {

enum class Activation : int32_t { none, relu, gelu, silu };

// Unquantized values. `data` is null for an optional argument that was left out.
struct Dense {
  const void* data = nullptr;
  DType dtype = DType::float32;
};

// The arrays of a quantized matrix. Its layout says which there are, and the others are null.
template <bool kWritable>
struct Parts {
  template <class T>
  using Pointer = std::conditional_t<kWritable, T, const T>*;

  Pointer<uint8_t> data = nullptr;
  Pointer<void> scale = nullptr;
  Pointer<float> global_scale = nullptr;  // Under two-level scales.
  Pointer<int8_t> zero_point = nullptr;   // Of any value, in the element's range or not.

  // Those of a later matrix in a batch, where each part holds its matrices end to end.
  QK_INLINE Parts of_matrix(const Layout& layout, int64_t index) const {
    const int64_t blocks = index * layout.blocks();
    return {data + index * layout.rows * layout.row_bytes,
            static_cast<Pointer<uint8_t>>(scale) + blocks * layout.scale.bytes(),
            global_scale ? global_scale + index : nullptr, zero_point ? zero_point + blocks : nullptr};
  }
};

// Its values are (code - zero point) * scale. A stored scale may be zero or negative.
struct Quantized : Parts<false> {
  Layout layout;

  QK_INLINE Quantized matrix(int64_t index) const { return {of_matrix(layout, index), layout}; }
};

QK_INLINE Quantized quantized(const Parts<true>& parts, const Layout& layout) {
  return {{parts.data, parts.scale, parts.global_scale, parts.zero_point}, layout};
}

}  // namespace qk
