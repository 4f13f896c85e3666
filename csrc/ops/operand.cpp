#include "ops/operand.h"

#include <algorithm>

namespace qk::ops {
namespace {

ScalarType data_dtype(const Element& element) {
  if (element == kInt8) return ScalarType::Char;
  if (element == kE4m3) return ScalarType::Float8_e4m3fn;
  return element == kE5m2 ? ScalarType::Float8_e5m2 : ScalarType::Byte;
}

ScalarType scale_dtype(const ScaleType& type) {
  if (type.is_power_of_two()) return ScalarType::Byte;
  if (type.is_two_level()) return ScalarType::Float8_e4m3fn;
  return type.is_fp32() ? ScalarType::Float : type == kFp16Scale ? ScalarType::Half : ScalarType::BFloat16;
}

// Hands out an operand's parts in order, and refuses one that is missing, misshapen or left over.
class PartReader {
 public:
  PartReader(Call& call, const char* operand, const TensorList& parts)
      : call_(call), operand_(operand), parts_(parts) {}

  // Without a shape, the part is one value.
  const void* next(const char* part, ScalarType dtype, std::optional<Sizes> shape) {
    last_ = part;
    std::string name = operand_;
    (name += '.') += part;
    if (position_ == parts_.size()) call_.fail(name, " is missing from the parts, and the format needs it");
    const Tensor& tensor = parts_[position_++];
    // float8 may also come as its bytes, for tools such as torch.library.opcheck that cannot handle it.
    const bool is_float8 = dtype == ScalarType::Float8_e4m3fn || dtype == ScalarType::Float8_e5m2;
    if (!is_float8 || tensor.scalar_type() != ScalarType::Byte)
      call_.expect_dtype(name.c_str(), tensor, dtype);
    if (shape) call_.expect_shape(name.c_str(), tensor, *shape);
    if (!shape && tensor.numel() != 1)
      call_.fail(name, " has shape ", describe(tensor.sizes()), "; it must be one value");
    return call_.read(name.c_str(), tensor);
  }

  void finish() const {
    if (position_ < parts_.size()) {
      call_.fail(operand_, " has ", parts_.size(), " parts, but its format has ", position_, ", ending with ",
                 last_, ", and no other global_scale or zero_point");
    }
  }

 private:
  Call& call_;
  const char* operand_;
  const TensorList& parts_;
  const char* last_ = "";
  size_t position_ = 0;
};

// The shapes of the parts that have an entry for each block, and for each matrix.
class PartShapes {
 public:
  PartShapes(const Layout& layout, int64_t count, bool batched)
      : sizes_{count, layout.row_blocks, layout.col_blocks}, batched_(batched) {}

  Sizes blocks() const { return batched_ ? Sizes(sizes_, 3) : Sizes(sizes_ + 1, 2); }
  Sizes matrices() const { return Sizes(sizes_, batched_ ? 1 : 0); }

 private:
  int64_t sizes_[3];
  bool batched_;
};

}  // namespace

const Tensor& data_of(const char* op, const char* name, const TensorList& parts) {
  if (parts.empty()) throw std::invalid_argument(std::string(op) + ": " + name + ".data is missing");
  return parts.front();
}

Operand read_operand(Call& call, const char* name, const TensorList& parts, const Format& format,
                     int64_t cols) {
  const Sizes sizes = data_of(call.name(), name, parts).sizes();
  const bool batched = parts.size() > 1 && parts[1].dim() == 3 && sizes.size() == 3;
  const Batch stored = call.batch(name, sizes, batched);
  call.matrix(name, {std::max<int64_t>(stored.count, 1) * stored.rows, cols});
  Quantized q{{}, layout_of(format, stored.rows, cols)};
  if (stored.cols != q.layout.row_bytes) {
    call.fail(name, " has rows of ", stored.cols, " bytes, but ", cols, " columns take ", q.layout.row_bytes);
  }
  const PartShapes shapes(q.layout, stored.count, batched);
  PartReader reader(call, name, parts);
  q.data = static_cast<const uint8_t*>(reader.next("data", data_dtype(format.element), sizes));
  q.scale = reader.next("scale", scale_dtype(format.scale), shapes.blocks());
  if (format.scale.is_two_level()) {
    const auto shape = batched ? std::optional(shapes.matrices()) : std::nullopt;
    q.global_scale = static_cast<const float*>(reader.next("global_scale", ScalarType::Float, shape));
  }
  if (format.has_zero_point)
    q.zero_point = static_cast<const int8_t*>(reader.next("zero_point", ScalarType::Char, shapes.blocks()));
  reader.finish();
  return {format, q, stored.count, batched};
}

bool shares_no_scale(const Format& format, int64_t count, int64_t rows) {
  const bool has_own_blocks = format.block_rows != kWholeAxis && rows % format.block_rows == 0;
  return count == 1 || (has_own_blocks && !format.scale.is_two_level());
}

std::optional<Quantized> as_one_matrix(const Operand& operand) {
  Quantized q = operand.first;
  if (operand.count == 1) return q;
  if (!shares_no_scale(operand.format, operand.count, q.layout.rows)) return std::nullopt;
  q.layout = layout_of(operand.format, operand.count * q.layout.rows, q.layout.cols);
  return q;
}

TensorList allocate_parts(const Call& call, const Tensor& x, bool batched, Cast& cast) {
  const Layout& layout = cast.layout;
  const PartShapes shapes(layout, batched ? x.size(0) : 1, batched);
  TensorList parts;
  parts.reserve(std::tuple_size_v<PartTuple>);
  const auto add = [&](Sizes shape, ScalarType dtype) {
    return parts.emplace_back(call.empty(shape, dtype)).mutable_data_ptr();
  };
  const ScalarType dtype = data_dtype(layout.element);
  parts.push_back(layout.element.bits < 8 ? call.empty(x.sizes(), layout.row_bytes, dtype)
                                          : call.empty(x.sizes(), dtype));
  cast.out.data = static_cast<uint8_t*>(parts.front().mutable_data_ptr());
  cast.out.scale = add(shapes.blocks(), scale_dtype(layout.scale));
  if (layout.scale.is_two_level())
    cast.out.global_scale = static_cast<float*>(add(shapes.matrices(), ScalarType::Float));
  if (layout.has_zero_point)
    cast.out.zero_point = static_cast<int8_t*>(add(shapes.blocks(), ScalarType::Char));
  return parts;
}

void allocate_temporary_parts(Call& call, Cast& cast) {
  const Layout& layout = cast.layout;
  // One allocation, with each part aligned as if it had its own.
  const int64_t scale = round_up(layout.rows * layout.row_bytes, 256);
  const int64_t zero_point = scale + round_up(layout.blocks() * layout.scale.bytes(), 256);
  const int64_t global_scale = zero_point + (layout.has_zero_point ? round_up(layout.blocks(), 256) : 0);
  uint8_t* const memory = call.temporary(global_scale + sizeof(float));
  cast.out.data = memory;
  cast.out.scale = memory + scale;
  if (layout.scale.is_two_level()) cast.out.global_scale = reinterpret_cast<float*>(memory + global_scale);
  if (layout.has_zero_point) cast.out.zero_point = reinterpret_cast<int8_t*>(memory + zero_point);
}

PartTuple as_tuple(const Call& call, TensorList parts) {
  if (parts.size() == 2) parts.push_back(call.empty({0}, ScalarType::Float));
  if (parts.size() != 3) call.fail("it cannot return a format of ", parts.size(), " parts");
  return {std::move(parts[0]), std::move(parts[1]), std::move(parts[2])};
}

}  // namespace qk::ops
