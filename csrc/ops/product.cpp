// The matrix product: `linear` for a float x, which it may quantize first, and `quantized_mm` for a quantized
// one.
#include "formats/scale.h"
#include "ops/arguments.h"

namespace qk::ops {
namespace {

// Fills in all of a product but x.
Product read_product(Call& call, const Tensor& x, int64_t k, const Tensor& w, const OptionalTensor& bias,
                     const OptionalText& activation, const Text& w_format, const Tensor& w_scale,
                     const OptionalTensor& w_global_scale) {
  if (x.dim() == 0 || w.dim() != 2) {
    call.fail("x has shape ", describe(x.sizes()), " and w ", describe(w.sizes()),
              "; use [..., K] and [N, K]");
  }
  Product p{};
  p.w = read_quantized(call, "w", w, w_scale, w_global_scale, parse_format(call, w_format), k);
  p.m = call.matrix("x", x.sizes()).rows;
  p.n = p.w.layout.rows;
  p.k = k;
  p.bias = call.read_vector("bias", bias, p.n);
  p.activation = parse_activation(call, activation);
  return p;
}

// Checks what depends on both operands, and allocates the result.
Tensor allocate_output(Call& call, const Tensor& x, ScalarType dtype, Product& p) {
  if (is_exact_int8(p) && p.k >= kExactInt8Limit) {
    call.fail("K is ", p.k, "; an int32 sum of int8 products needs K below ", kExactInt8Limit);
  }
  if (dtype == ScalarType::Int && !is_exact_int8(p)) {
    call.fail("out_dtype is torch.int32, which needs int8 x and w with scales per row or tensor");
  }
  p.out_dtype = dtype == ScalarType::Int ? DType::int32 : call.float_dtype("out_dtype", dtype);
  Shape shape = shape_of(x);
  shape.back() = p.n;
  call.matrix("the output", shape);
  Tensor out = call.empty(shape, dtype);
  p.out = out.mutable_data_ptr();
  return out;
}

Tensor linear(const Tensor& x, const Tensor& w, std::optional<ScalarType> out_dtype,
              const OptionalTensor& bias, const OptionalText& activation, const Text& w_format,
              const Tensor& w_scale, const OptionalTensor& w_global_scale, const OptionalText& x_format,
              const OptionalTensor& x_scale, const OptionalTensor& smooth) {
  Call call("linear", "x", x);
  const int64_t k = x.dim() == 0 ? 1 : x.size(x.dim() - 1);
  Product p = read_product(call, x, k, w, bias, activation, w_format, w_scale, w_global_scale);
  const ScalarType dtype = out_dtype.value_or(x.scalar_type());
  if (!x_format) {
    if (x_scale || smooth) call.fail("x_scale and smooth need an x_format to apply to");
    p.x_dense = call.read_floats("x", x);
    Tensor out = allocate_output(call, x, dtype, p);
    if (out.numel() > 0) call.launch(p);
    return out;
  }

  Cast cast = read_cast(call, x, parse_format(call, *x_format), x_scale, smooth);
  p.x_is_quantized = true;
  p.x.layout = cast.layout;
  Tensor out = allocate_output(call, x, dtype, p);
  if (out.numel() == 0) return out;
  // One allocation for the three parts of the quantized x, each aligned as if it had its own.
  const int64_t data_bytes = round_up(p.m * cast.layout.row_bytes, 256);
  const int64_t scales =
      round_up(cast.layout.row_blocks * cast.layout.col_blocks * cast.layout.scale.bytes(), 256);
  p.x.data = cast.out.data = call.temporary(data_bytes + scales + 4);
  p.x.scale = cast.out.scale = cast.out.data + data_bytes;
  if (cast.layout.scale.is_two_level()) {
    p.x.global_scale = cast.out.global_scale = reinterpret_cast<float*>(cast.out.data + data_bytes + scales);
  }
  call.launch(cast);
  call.launch(p);
  return out;
}

Tensor quantized_mm(const Tensor& x, const Tensor& w, std::optional<ScalarType> out_dtype,
                    const OptionalTensor& bias, const OptionalText& activation, const Text& w_format,
                    const Tensor& w_scale, const OptionalTensor& w_global_scale, const Text& x_format,
                    const Tensor& x_scale, const OptionalTensor& x_global_scale, int64_t k) {
  Call call("linear", "x", x);
  Product p = read_product(call, x, k, w, bias, activation, w_format, w_scale, w_global_scale);
  p.x_is_quantized = true;
  p.x = read_quantized(call, "x", x, x_scale, x_global_scale, parse_format(call, x_format), k);
  Tensor out = allocate_output(call, x, out_dtype.value_or(ScalarType::Float), p);
  if (out.numel() > 0) call.launch(p);
  return out;
}

template <class Library>
void bind(Library& library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("linear.no_grad", TORCH_BOX(&linear));
  library.impl("quantized_mm", TORCH_BOX(&quantized_mm));
  library.impl("quantized_mm.no_grad", TORCH_BOX(&quantized_mm));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string shared =
      "(Tensor x, Tensor w, ScalarType? out_dtype, Tensor? bias, str? activation, "
      "str w_format, Tensor w_scale, Tensor? w_global_scale, ";
  for (const std::string overload : {"", ".no_grad"}) {
    library.def(
        ("linear" + overload + shared + "str? x_format, Tensor? x_scale, Tensor? smooth) -> Tensor").c_str());
    library.def(("quantized_mm" + overload + shared +
                 "str x_format, Tensor x_scale, Tensor? x_global_scale, SymInt k) -> Tensor")
                    .c_str());
  }
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
