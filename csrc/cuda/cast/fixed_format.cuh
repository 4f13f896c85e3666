// Kernels for any format, and faster copies of them for the common ones.
//
// A cast kernel reads its element type and kind of scale from its argument, and branches on them once for
// each chunk, so a new format needs no new kernel. But an H100 has time for only about 25 instructions an
// element, and the general form of a narrow format takes 30. So a kernel starts with `Format::fix(cast)`,
// which for a FixedFormat overwrites those fields with constants; the compiler then folds the branches and
// the codec.
#pragma once

#include <string_view>

#include "cuda/common/dense.cuh"

namespace qk::cuda {

struct AnyFormat {
  static constexpr bool kMaySmooth = true;

  static __device__ __forceinline__ const Cast& fix(const Cast& cast) { return cast; }
};

constexpr int element_index(std::string_view name) {
  int index = 0;
  while (name != kElements[index].name) ++index;
  return index;
}

// `kSmooths` is whether the copy keeps the code for smoothing, which takes registers.
template <int kElement, ScaleKind kScale, bool kSmooths = false>
struct FixedFormat {
  static constexpr bool kMaySmooth = kSmooths;

  static bool fits(const Cast& cast) {
    return cast.layout.element == kElements[kElement].element && cast.layout.scale == kScale &&
           (kSmooths || cast.smooth == nullptr);
  }

  static __device__ __forceinline__ Cast fix(Cast cast) {
    constexpr Element element = kElements[kElement].element;
    cast.layout.element = element;
    cast.layout.scale = kScale;
    if (!kSmooths) cast.smooth = nullptr;
    return cast;
  }
};

template <class... Formats>
struct FormatList {
  // Calls `f(value of x's type, the first format that fits)`.
  template <class F>
  static void dispatch(const Cast& cast, F f) {
    with_float_type(cast.x.dtype, [&](auto type) {
      if (!((Formats::fits(cast) && (f(type, Formats{}), true)) || ...)) f(type, AnyFormat{});
    });
  }
};

}  // namespace qk::cuda
