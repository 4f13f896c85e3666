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

// What a copy keeps the code for, beyond the cast itself. Each takes registers.
enum class Transform { none, smooth, smooth_and_rotate };

struct AnyFormat {
  static constexpr Transform kTransform = Transform::smooth_and_rotate;

  static __device__ __forceinline__ const Cast& fix(const Cast& cast) { return cast; }
};

// The row of kElements or kScales that has a name.
template <class Row, size_t kRows>
constexpr int row_named(const Row (&table)[kRows], std::string_view name) {
  int index = 0;
  while (name != table[index].name) ++index;
  return index;
}

constexpr int element_row(std::string_view name) { return row_named(kElements, name); }
constexpr int scale_row(std::string_view name) { return row_named(kScales, name); }

template <int kElement, int kScale, Transform kKept = Transform::none, bool kZeroPoint = false>
struct FixedFormat {
  static constexpr Transform kTransform = kKept;

  static bool fits(const Cast& cast) {
    const Layout& layout = cast.layout;
    const Transform needed = cast.rotate > 1          ? Transform::smooth_and_rotate
                             : cast.smooth != nullptr ? Transform::smooth
                                                      : Transform::none;
    return layout.element == kElements[kElement].element && layout.scale == kScales[kScale].type &&
           layout.has_zero_point == kZeroPoint && needed <= kKept;
  }

  static __device__ __forceinline__ Cast fix(Cast cast) {
    constexpr Element fixed_element = kElements[kElement].element;
    constexpr ScaleType fixed_scale = kScales[kScale].type;
    cast.layout.element = fixed_element;
    cast.layout.scale = fixed_scale;
    cast.layout.has_zero_point = kZeroPoint;
    if (kKept < Transform::smooth) cast.smooth = nullptr;
    if (kKept < Transform::smooth_and_rotate) cast.rotate = 1;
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
