#include "ops/projections.h"

#include <cstring>
#include <utility>

#include "ops/arguments.h"

namespace qk::ops {
namespace {

bool same_contents(Call::Region a, Call::Region b) {
  if (!a.data || !b.data) return a.data == b.data;
  return a.bytes == b.bytes && memcmp(a.data, b.data, a.bytes) == 0;
}

bool prepare_alike(const Projection& first, const Projection& second) {
  const Cast &a = first.input, &b = second.input;
  const Layout &x = a.layout, &y = b.layout;
  return first.quantizes_input == second.quantizes_input && x.element == y.element && x.scale == y.scale &&
         x.rule == y.rule && x.has_zero_point == y.has_zero_point && x.block_rows == y.block_rows &&
         x.block_cols == y.block_cols && a.rotate == b.rotate &&
         same_contents({a.smooth, 4 * x.cols}, {b.smooth, 4 * y.cols}) &&
         same_contents(scale_region(a), scale_region(b)) &&
         same_contents(zero_point_region(a), zero_point_region(b));
}

void prepare_x(Call& call, Dense x, const Projection& layer, Product& p) {
  Cast cast = layer.input;
  cast.x = p.x_dense = x;
  p.x_is_quantized = layer.quantizes_input;
  if (layer.quantizes_input) {
    allocate_temporary_parts(call, cast);
    call.launch_on_cpu(cast);
    p.x = quantized(cast.out, cast.layout);
  } else {
    p.x_dense = transformed(call, x, p.m, cast);
  }
}

}  // namespace

ProjectionReader::ProjectionReader(Call& call, const TensorList& tensors, const std::vector<Text>& formats,
                                   const Tensor& options, int64_t layers)
    : call_(call), tensors_(tensors) {
  for (const Text& key : formats) formats_.push_back(parse_format(call, key));
  call.expect_dtype("options", options, ScalarType::Long);
  call.expect_shape("options", options, {layers, sizeof(Options) / sizeof(int64_t)});
  options_ = static_cast<const Options*>(call.read("options", options));
}

const Format& ProjectionReader::format_at(int64_t place) const {
  if (place < 0 || place >= static_cast<int64_t>(formats_.size()))
    call_.fail("the options name format ", place, " of ", formats_.size());
  return formats_[place];
}

const Tensor* ProjectionReader::take(const char* name, size_t count) {
  if (count > tensors_.size() - taken_) call_.fail("the tensors end before those of ", name, " do");
  return &tensors_[std::exchange(taken_, taken_ + count)];
}

Projection ProjectionReader::next(const char* name, int64_t rows, int64_t cols) {
  const Options options = *options_++;
  const Format& format = format_at(options.weight);
  const Tensor* const first = take(name, part_count(format));
  if (first->dim() != 2 || first->size(0) == 0)
    call_.fail(name, " has shape ", describe(first->sizes()), "; it must be [N, K], and not empty");
  const auto extra = [&](Extras which) {
    return options.extras & which ? OptionalTensor(*take(name, 1)) : std::nullopt;
  };

  Projection layer{read_operand(call_, name, {first, first + part_count(format)}, format, cols).first};
  call_.matrix("the output", {rows, layer.outputs()});
  layer.bias = call_.read_vector("bias", extra(kBias), layer.outputs());
  layer.quantizes_input = options.input != -1;
  layer.input.layout = layout_of(layer.quantizes_input ? format_at(options.input) : format, rows, cols);
  const OptionalTensor scale = extra(kScale), zero_point = extra(kZeroPoint);
  if (scale || zero_point) {
    if (!layer.quantizes_input)
      call_.fail(name, " has an input scale, but no input format for it to apply to");
    layer.input.given = read_given(call_, scale, zero_point, layer.input.layout);
  }
  read_transforms(call_, extra(kSmooth), options.rotate, layer.input);
  if (layer.quantizes_input && has_int8_rows(layer.input.layout) && has_int8_rows(layer.w.layout) &&
      cols >= kExactInt8Limit) {
    call_.fail("K is ", cols, "; an int32 sum of int8 products needs K below ", kExactInt8Limit);
  }
  bytes_ += layer.outputs() * layer.w.layout.row_bytes;
  return layer;
}

void project(Call& call, Dense x, int64_t weight_traffic, std::initializer_list<Projected> layers) {
  std::vector<Product> products;
  products.reserve(layers.size());
  const Projection* last = nullptr;
  for (const auto& [layer, out] : layers) {
    Product p = last ? products.back() : Product{layer.input.layout.rows, 0, layer.w.layout.cols};
    if (!last || !prepare_alike(*last, layer)) prepare_x(call, x, layer, p);
    p.n = layer.outputs(), p.w = layer.w, p.bias = layer.bias, p.out = out, p.out_dtype = x.dtype;
    p.weight_traffic = weight_traffic;
    products.push_back(p);
    last = &layer;
  }
  if (products.size() == 1) return call.launch_on_cpu(products[0]);
  call.launch_on_cpu(ProductList{products.data(), static_cast<int64_t>(products.size())});
}

}  // namespace qk::ops
