#include "ops/arguments.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "problems/decoder.h"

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

// Whether a given scale or zero point has an entry for each block. If not, it has just one.
bool is_per_block(const Call& call, const char* name, const Tensor& given, const Layout& layout,
                  int64_t count, bool batched) {
  if (given.numel() == 1) return false;
  // Any shape will do where flattening it cannot mix up rows and columns, as it would with [1, K].
  const int64_t width = given.dim() < 2 ? layout.col_blocks : given.size(given.dim() - 1);
  const bool unambiguous = width == layout.col_blocks || (layout.col_blocks == 1 && width != layout.cols);
  const bool matrices_first = !batched || given.dim() < 2 || given.size(0) == count;
  if (given.numel() != count * layout.blocks() || !unambiguous || !matrices_first) {
    const Shape blocks{count, layout.row_blocks, layout.col_blocks};
    call.fail(name, " has shape ", describe(given.sizes()), "; it needs one entry, or one for each block: ",
              describe(Sizes(blocks).slice(batched ? 0 : 1)));
  }
  return true;
}

}  // namespace

Format parse_format(const Call& call, std::string_view key) {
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
  const bool has_zero_point = rest.size() > 3 && rest.substr(rest.size() - 3) == ":zp";
  if (has_zero_point) rest.remove_suffix(3);
  const int rule = position(rest, {"floor", "rceil", "even", "ceil"});
  if (row == std::end(kElements) || block_rows == 0 || block_cols == 0 || scale == std::end(kScales) ||
      rule < 0) {
    call.fail("'", key, "' is not a format key such as 'e2m1:1:32:e8m0:floor'; Format.key gives one");
  }
  const Format format{row->element, block_rows, block_cols, scale->type, ScaleRule{rule}, has_zero_point};
  if (format.scale.is_power_of_two() && format.element.kind != ElementKind::floating &&
      (!(format.element == kInt8) || format.rule == ScaleRule::even)) {
    call.fail("the scale in '", key, "' has no meaning for ", name);
  }
  if (has_zero_point &&
      (format.element.kind != ElementKind::integer || format.scale.kind != ScaleKind::ratio))
    call.fail("the zero point in '", key, "' needs an integer element and an fp32, fp16 or bf16 scale");
  return format;
}

Activation parse_activation(const Call& call, const OptionalText& name) {
  if (!name) return Activation::none;
  const int found = position(*name, {"relu", "gelu", "silu"});
  if (found < 0) call.fail("activation is '", *name, "'; it must be relu, gelu or silu");
  return Activation{found + 1};
}

int32_t parse_rotation(const Call& call, const char* name, int64_t size, int64_t cols) {
  if (size < 1 || size > kLargestRotation || (size & (size - 1)) != 0)
    call.fail(name, " is ", size, "; it must be a power of two from 1 to ", kLargestRotation);
  if (cols % size != 0) call.fail(name, " is ", size, "; it must divide the ", cols, " columns");
  return static_cast<int32_t>(size);
}

GivenScale read_given(Call& call, const OptionalTensor& scale, const OptionalTensor& zero_point,
                      const Layout& layout, int64_t count, bool batched) {
  if (zero_point && !layout.has_zero_point) call.fail("a zero_point is given, but the format has none");
  if (layout.has_zero_point && !(scale && zero_point)) {
    call.fail("a ", scale ? "scale" : "zero_point", " is given without a ", scale ? "zero_point" : "scale",
              "; this format needs both or neither");
  }
  call.expect_dtype("scale", *scale, layout.scale.is_power_of_two() ? ScalarType::Byte : ScalarType::Float);
  GivenScale given;
  if (!layout.scale.is_two_level()) {
    given.per_block = is_per_block(call, "scale", *scale, layout, count, batched);
  } else if (scale->numel() != 1 && scale->numel() != count) {
    call.fail("scale has shape ", describe(scale->sizes()),
              "; above e4m3 block scales it is the tensor's one scale",
              batched ? ", or one for each matrix" : "");
  }
  given.data = call.read("scale", *scale);
  if (zero_point) {
    call.expect_dtype("zero_point", *zero_point, ScalarType::Char);
    given.zero_point_per_block = is_per_block(call, "zero_point", *zero_point, layout, count, batched);
    given.zero_point = static_cast<const int8_t*>(call.read("zero_point", *zero_point));
  }
  return given;
}

Cast read_cast(Call& call, const Tensor& x, const Format& format, const OptionalTensor& scale,
               const OptionalTensor& zero_point, bool batched) {
  const Batch batch = call.batch("x", x.sizes(), batched);
  Cast cast;
  cast.layout = layout_of(format, batch.rows, batch.cols);
  if (scale || zero_point)
    cast.given = read_given(call, scale, zero_point, cast.layout, batch.count, batched);
  cast.x = call.read_floats("x", x);
  return cast;
}

void read_transforms(Call& call, const OptionalTensor& smooth, std::optional<int64_t> rotate, Cast& cast) {
  if (smooth) call.expect_dtype("smooth", *smooth, ScalarType::Float);
  cast.smooth = static_cast<const float*>(call.read_vector("smooth", smooth, cast.layout.cols).data);
  if (rotate) cast.rotate = parse_rotation(call, "rotate", *rotate, cast.layout.cols);
}

Dense transformed(Call& call, Dense x, int64_t rows, const Cast& cast) {
  const int64_t cols = cast.layout.cols;
  if (!cast.transforms() || cols == 0) return x;
  float* const out = reinterpret_cast<float*>(call.temporary(rows * cols * sizeof(float)));
  call.launch_on_cpu(Transform{rows, cols, x, cast.smooth, cast.rotate, out});
  return {out};
}

Call::Region input_region(const Cast& cast) {
  return {cast.x.data, cast.layout.rows * cast.layout.cols * size_of(cast.x.dtype)};
}

Call::Region scale_region(const Cast& cast) {
  const int64_t count = cast.given.per_block ? cast.layout.blocks() : 1;
  return {cast.given.data, cast.layout.scale.is_power_of_two() ? count : 4 * count};
}

Call::Region zero_point_region(const Cast& cast) {
  return {cast.given.zero_point, cast.given.zero_point_per_block ? cast.layout.blocks() : 1};
}

}  // namespace qk::ops
