#include "ops/arguments.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "formats/scale.h"

namespace qk::ops {
namespace {

// The position of `name` among `names`, or -1.
int position(std::string_view name, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? -1 : static_cast<int>(found - names.begin());
}

// 0 if it is no block size.
int64_t parse_block(std::string_view text) {
  int64_t size = 0;
  const bool whole =
      std::from_chars(text.data(), text.data() + text.size(), size).ptr == text.data() + text.size();
  // No axis is longer than the limit, so larger blocks all mean the same.
  return whole && size >= kWholeAxis ? std::min(size, kMaxElements) : 0;
}

ScalarType data_dtype(const Element& element) {
  if (element == kInt8) return ScalarType::Char;
  if (element == kE4m3) return ScalarType::Float8_e4m3fn;
  return element == kE5m2 ? ScalarType::Float8_e5m2 : ScalarType::Byte;
}

ScalarType scale_dtype(const ScaleType& kind) {
  if (kind.is_fp32()) return ScalarType::Float;
  return kind.is_power_of_two() ? ScalarType::Byte : ScalarType::Float8_e4m3fn;
}

// float8 may also come as its bytes, for tools such as torch.library.opcheck that cannot handle it.
void expect_stored(const Call& call, const char* name, const Tensor& tensor, ScalarType dtype) {
  const bool is_float8 = dtype == ScalarType::Float8_e4m3fn || dtype == ScalarType::Float8_e5m2;
  if (!is_float8 || tensor.scalar_type() != ScalarType::Byte) call.expect_dtype(name, tensor, dtype);
}

GivenScale read_given_scale(Call& call, const Tensor& scale, const Layout& layout) {
  call.expect_dtype("scale", scale, layout.scale.is_power_of_two() ? ScalarType::Byte : ScalarType::Float);
  if (scale.numel() == 1) return {call.read("scale", scale), false};
  if (layout.scale.is_two_level()) {
    call.fail("scale has shape ", describe(scale.sizes()),
              "; above e4m3 block scales it is the tensor's one scale");
  }
  // Any shape will do where flattening it cannot mix up rows and columns, as it would with [1, K].
  const int64_t width = scale.dim() < 2 ? layout.col_blocks : scale.size(scale.dim() - 1);
  const bool unambiguous = width == layout.col_blocks || (layout.col_blocks == 1 && width != layout.cols);
  if (scale.numel() != layout.row_blocks * layout.col_blocks || !unambiguous) {
    call.fail("scale has shape ", describe(scale.sizes()), "; it needs one entry, or one for each block: ",
              describe({layout.row_blocks, layout.col_blocks}));
  }
  return {call.read("scale", scale), true};
}

}  // namespace

Format parse_format(const Call& call, const std::string& key) {
  std::string_view rest = key;
  const auto next = [&rest] {
    const std::string_view field = rest.substr(0, rest.find(':'));
    rest.remove_prefix(std::min(rest.size(), field.size() + 1));
    return field;
  };
  const std::string_view name = next();
  const auto* row =
      std::find_if(std::begin(kElements), std::end(kElements), [&](const auto& e) { return name == e.name; });
  const int64_t block_rows = parse_block(next()), block_cols = parse_block(next());
  const std::string_view scale_name = next();
  const auto* scale = std::find_if(std::begin(kScales), std::end(kScales),
                                   [&](const auto& s) { return scale_name == s.name; });
  const int rule = position(rest, {"floor", "rceil", "even", "ceil"});
  if (row == std::end(kElements) || block_rows == 0 || block_cols == 0 || scale == std::end(kScales) ||
      rule < 0) {
    call.fail("'", key, "' is not a format key such as 'e2m1:1:32:e8m0:floor'; Format.key gives one");
  }
  const Format format{row->element, block_rows, block_cols, scale->type, ScaleRule{rule}};
  if (format.scale.is_power_of_two() && format.element.kind != ElementKind::floating &&
      (!(format.element == kInt8) || format.rule == ScaleRule::even)) {
    call.fail("the scale in '", key, "' has no meaning for ", name);
  }
  return format;
}

Activation parse_activation(const Call& call, const OptionalText& name) {
  if (!name) return Activation::none;
  const int found = position(*name, {"relu", "gelu", "silu"});
  if (found < 0) call.fail("activation is '", *name, "'; it must be relu, gelu or silu");
  return Activation{found + 1};
}

Quantized read_quantized(Call& call, const char* name, const Tensor& data, const Tensor& scale,
                         const OptionalTensor& global_scale, const Format& format, int64_t cols) {
  expect_stored(call, name, data, data_dtype(format.element));
  const Matrix stored = call.matrix(name, data.sizes());
  call.matrix(name, {stored.rows, cols});
  const Layout layout = layout_of(format, stored.rows, cols);
  if (stored.cols != layout.row_bytes) {
    call.fail(name, " has rows of ", stored.cols, " bytes, but ", cols, " columns take ", layout.row_bytes);
  }
  const std::string scale_name = name + std::string(".scale");
  expect_stored(call, scale_name.c_str(), scale, scale_dtype(format.scale));
  call.expect_shape(scale_name.c_str(), scale, {layout.row_blocks, layout.col_blocks});
  Quantized q{{static_cast<const uint8_t*>(call.read(name, data)), call.read(scale_name.c_str(), scale)},
              layout};
  if (format.scale.is_two_level()) {
    const std::string global_name = name + std::string(".global_scale");
    if (!global_scale || global_scale->numel() != 1)
      call.fail(global_name, " must be one value, since the scales are e4m3");
    call.expect_dtype(global_name.c_str(), *global_scale, ScalarType::Float);
    q.global_scale = static_cast<const float*>(call.read(global_name.c_str(), *global_scale));
  }
  return q;
}

Cast read_cast(Call& call, const Tensor& x, const Format& format, const OptionalTensor& scale,
               const OptionalTensor& smooth) {
  const Matrix matrix = call.matrix("x", x.sizes());
  Cast cast;
  cast.layout = layout_of(format, matrix.rows, matrix.cols);
  if (scale) cast.given = read_given_scale(call, *scale, cast.layout);
  if (smooth) call.expect_dtype("smooth", *smooth, ScalarType::Float);
  cast.smooth = static_cast<const float*>(call.read_vector("smooth", smooth, matrix.cols).data);
  cast.x = call.read_floats("x", x);
  return cast;
}

QuantizedTensors allocate_quantized(const Call& call, const Tensor& x, Cast& cast) {
  const Layout& layout = cast.layout;
  Shape shape = shape_of(x);
  if (layout.element.bits < 8) (shape.empty() ? shape.emplace_back() : shape.back()) = layout.row_bytes;
  const bool has_global = layout.scale.is_two_level();
  Tensor data = call.empty(shape, data_dtype(layout.element));
  Tensor scale = call.empty({layout.row_blocks, layout.col_blocks}, scale_dtype(layout.scale));
  Tensor global_scale = call.empty(has_global ? Shape{} : Shape{0}, ScalarType::Float);
  cast.out.data = static_cast<uint8_t*>(data.mutable_data_ptr());
  cast.out.scale = scale.mutable_data_ptr();
  cast.out.global_scale = has_global ? static_cast<float*>(global_scale.mutable_data_ptr()) : nullptr;
  return {std::move(data), std::move(scale), std::move(global_scale)};
}

Call::Region input_region(const Cast& cast) {
  return {cast.x.data, cast.layout.rows * cast.layout.cols * size_of(cast.x.dtype)};
}

Call::Region scale_region(const Cast& cast) {
  const int64_t count = cast.given.per_block ? cast.layout.row_blocks * cast.layout.col_blocks : 1;
  return {cast.given.data, cast.layout.scale.is_power_of_two() ? count : 4 * count};
}

}  // namespace qk::ops
