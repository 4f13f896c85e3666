// Matrix products: `linear` for a float x, which it may quantize first, `quantized_mm` for a quantized one,
// and `grouped_linear` for either with a batch of weights.
#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops {
namespace {

// Fills in all of a product but x, the bias and the output.
Product product_of(const Call& call, const Tensor& x, const Quantized& w, const OptionalText& activation) {
  Product p{};
  p.w = w;
  p.m = call.matrix("x", x.sizes()).rows;
  p.n = w.layout.rows;
  p.k = w.layout.cols;
  p.activation = parse_activation(call, activation);
  return p;
}

// Also fills in the bias, for a product with one weight.
Product read_product(Call& call, const Tensor& x, int64_t k, const TensorList& w, const Text& w_format,
                     const OptionalTensor& bias, const OptionalText& activation) {
  const Tensor& data = data_of(call.name(), "w", w);
  if (x.dim() == 0 || data.dim() != 2) {
    call.fail("x has shape ", describe(x.sizes()), " and w ", describe(data.sizes()),
              "; use [..., K] and [N, K], or grouped_linear for a batch of weights");
  }
  Product p =
      product_of(call, x, read_operand(call, "w", w, parse_format(call, w_format), k).first, activation);
  p.bias = call.read_vector("bias", bias, p.n);
  return p;
}

void read_quantized_x(Call& call, const TensorList& x, const Text& format, Product& p) {
  const auto rows = as_one_matrix(read_operand(call, "x", x, parse_format(call, format), p.k));
  if (!rows) call.fail("x is batched, with scales that one matrix cannot hold; multiply each x[e] by itself");
  p.x_is_quantized = true;
  p.x = *rows;
}

// Checks what depends on both operands, and allocates the result.
Tensor allocate_output(Call& call, const Tensor& x, ScalarType dtype, Product& p) {
  if (is_exact_int8(p) && p.k >= kExactInt8Limit) {
    call.fail("K is ", p.k, "; an int32 sum of int8 products needs K below ", kExactInt8Limit);
  }
  if (dtype == ScalarType::Int && !is_exact_int8(p)) {
    call.fail(
        "out_dtype is torch.int32, which needs int8 x and w with scales per row or tensor and no zero "
        "points");
  }
  p.out_dtype = dtype == ScalarType::Int ? DType::int32 : call.float_dtype("out_dtype", dtype);
  call.matrix("the output", {p.m, p.n});
  Tensor out = call.empty(x.sizes(), p.n, dtype);
  p.out = out.mutable_data_ptr();
  return out;
}

// Makes x what `cast` will write, and allocates that and the result.
Tensor prepare_to_quantize(Call& call, const Tensor& x, ScalarType dtype, Cast& cast, Product& p) {
  p.x_is_quantized = true;
  p.x.layout = cast.layout;
  Tensor out = allocate_output(call, x, dtype, p);
  if (out.numel() == 0) return out;
  allocate_temporary_parts(call, cast);
  p.x = quantized(cast.out, cast.layout);
  return out;
}

// `linear` for a layer that keeps w's scales as Blackwell's tensor cores take them. Without `swizzled`, they
// are returned after the result if this product needed them, for later calls to pass in.
TensorList linear_swizzled(const Tensor& x, const TensorList& w, const Text& w_format,
                           const OptionalTensor& bias, OptionalDType out_dtype, const Text& x_format,
                           const OptionalTensor& x_scale, const OptionalTensor& smooth,
                           std::optional<int64_t> rotate, const OptionalTensor& swizzled) {
  Call call("linear", "x", x);
  Product p = read_product(call, x, x.dim() == 0 ? 1 : x.size(x.dim() - 1), w, w_format, bias, {});
  Cast cast = read_cast(call, x, parse_format(call, x_format), x_scale, {});
  read_transforms(call, smooth, rotate, cast);
  Tensor out = prepare_to_quantize(call, x, out_dtype.value_or(x.scalar_type()), cast, p);
  if (out.numel() == 0) return {out};

  TensorList results{out};
  const int64_t bytes = call.swizzled_bytes(p);
  if (bytes != 0 && swizzled) {
    call.expect_dtype("swizzled", *swizzled, ScalarType::Byte);
    call.expect_shape("swizzled", *swizzled, {bytes});
    p.swizzled = static_cast<uint8_t*>(const_cast<void*>(call.read("swizzled", *swizzled)));
    p.is_swizzled = true;
    if (reinterpret_cast<uintptr_t>(p.swizzled) % 16 != 0) call.fail("swizzled must be aligned to 16 bytes");
  } else if (bytes != 0) {
    results.push_back(call.empty({bytes}, ScalarType::Byte));
    p.swizzled = static_cast<uint8_t*>(results.back().mutable_data_ptr());
  }
  call.launch(cast);
  call.launch(p);
  return results;
}

// The first matrix of an [E, N, K] weight.
Quantized read_experts(Call& call, const TensorList& parts, const Format& format, int64_t k) {
  const Operand w = read_operand(call, "w", parts, format, k);
  if (w.batched) return w.first;
  const Batch batch = call.batch("w", parts.front().sizes(), true);
  if (!shares_no_scale(format, batch.count, batch.rows))
    call.fail("w has scales that span its matrices; quantize it with batched=True");
  call.matrix("w", {batch.rows, k});
  Quantized first = w.first;
  first.layout = layout_of(format, batch.rows, k);
  return first;
}

// A GPU could not do this without waiting, so there bad offsets give an output of NaN.
void check_offsets(const Call& call, const GroupedProduct& p) {
  for (int64_t group = 0, start = 0; group < p.groups; start = p.offsets[group++]) {
    if (p.offsets[group] < start || p.offsets[group] > p.all.m) {
      call.fail("offsets[", group, "] is ", p.offsets[group], "; it must be from ", start, " to ", p.all.m,
                ", since each is the end of an expert's rows in x");
    }
  }
}

// Without an `x_format`, x is a list of one float tensor.
Tensor grouped_linear(const TensorList& x, const TensorList& w, const Text& w_format,
                      const OptionalTensor& bias, const OptionalText& activation, OptionalDType out_dtype,
                      const OptionalText& x_format, int64_t k, const Tensor& offsets) {
  const Tensor& rows = data_of("grouped_linear", "x", x);
  const Tensor& experts = data_of("grouped_linear", "w", w);
  Call call("grouped_linear", "x", rows);
  if (rows.dim() != 2 || experts.dim() != 3) {
    call.fail("x has shape ", describe(rows.sizes()), " and w ", describe(experts.sizes()),
              "; use [M, K] and a batched [E, N, K]");
  }
  const Quantized first = read_experts(call, w, parse_format(call, w_format), k);
  GroupedProduct p{product_of(call, rows, first, activation), experts.size(0), nullptr};
  if (x_format) {
    read_quantized_x(call, x, *x_format, p.all);
  } else {
    if (x.size() != 1) call.fail("x has ", x.size(), " parts, but no x_format; a float x is one tensor");
    call.expect_shape("x", rows, {p.all.m, k});
    p.all.x_dense = call.read_floats("x", rows);
  }
  if (bias) {
    call.expect_shape("bias", *bias, {p.groups, p.all.n});
    p.all.bias = call.read_floats("bias", *bias);
  }
  call.expect_dtype("offsets", offsets, ScalarType::Int);
  call.expect_shape("offsets", offsets, {p.groups});
  p.offsets = static_cast<const int32_t*>(call.read("offsets", offsets));
  if (!offsets.is_cuda()) check_offsets(call, p);
  const ScalarType dtype = out_dtype.value_or(x_format ? ScalarType::Float : rows.scalar_type());
  call.float_dtype("out_dtype", dtype);
  Tensor out = allocate_output(call, rows, dtype, p.all);
  if (out.numel() > 0) call.launch(p);
  return out;
}

template <class Library>
void bind(Library& library) {
  library.impl("linear_v2", TORCH_BOX(&linear));
  library.impl("linear_v2.no_grad", TORCH_BOX(&linear));
  library.impl("_linear_swizzled", TORCH_BOX(&linear_swizzled));
  library.impl("quantized_mm_v2", TORCH_BOX(&quantized_mm));
  library.impl("quantized_mm_v2.no_grad", TORCH_BOX(&quantized_mm));
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear));
  library.impl("grouped_linear.no_grad", TORCH_BOX(&grouped_linear));
}

}  // namespace

Tensor linear(const Tensor& x, const TensorList& w, const Text& w_format, const OptionalTensor& bias,
              const OptionalText& activation, OptionalDType out_dtype, const OptionalText& x_format,
              const OptionalTensor& x_scale, const OptionalTensor& x_zero_point, const OptionalTensor& smooth,
              std::optional<int64_t> rotate) {
  Call call("linear", "x", x);
  const int64_t k = x.dim() == 0 ? 1 : x.size(x.dim() - 1);
  Product p = read_product(call, x, k, w, w_format, bias, activation);
  const ScalarType dtype = out_dtype.value_or(x.scalar_type());
  if (!x_format) {
    if (x_scale || x_zero_point) call.fail("x_scale and x_zero_point need an x_format to apply to");
    Cast cast;
    cast.layout.cols = k;
    read_transforms(call, smooth, rotate, cast);
    if (cast.transforms() && x.is_cuda())
      call.fail("on a GPU, smooth and rotate need an x_format to apply to");
    p.x_dense = call.read_floats("x", x);
    Tensor out = allocate_output(call, x, dtype, p);
    if (out.numel() == 0) return out;
    p.x_dense = transformed(call, p.x_dense, p.m, cast);
    call.launch(p);
    return out;
  }

  Cast cast = read_cast(call, x, parse_format(call, *x_format), x_scale, x_zero_point);
  read_transforms(call, smooth, rotate, cast);
  Tensor out = prepare_to_quantize(call, x, dtype, cast, p);
  if (out.numel() == 0) return out;
  call.launch(cast);
  call.launch(p);
  return out;
}

Tensor quantized_mm(const TensorList& x, const TensorList& w, const Text& w_format,
                    const OptionalTensor& bias, const OptionalText& activation, OptionalDType out_dtype,
                    const Text& x_format, int64_t k) {
  const Tensor& rows = data_of("linear", "x", x);
  Call call("linear", "x", rows);
  Product p = read_product(call, rows, k, w, w_format, bias, activation);
  read_quantized_x(call, x, x_format, p);
  Tensor out = allocate_output(call, rows, out_dtype.value_or(ScalarType::Float), p);
  if (out.numel() > 0) call.launch(p);
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string shared =
      "Tensor[] w, str w_format, Tensor? bias, str? activation, ScalarType? out_dtype, ";
  define(library, {"linear_v2", "linear_v2.no_grad"},
         "(Tensor x, " + shared +
             "str? x_format, Tensor? x_scale, Tensor? x_zero_point, Tensor? smooth, int? rotate) -> Tensor");
  library.def(
      "_linear_swizzled(Tensor x, Tensor[] w, str w_format, Tensor? bias, ScalarType? out_dtype, str "
      "x_format, "
      "Tensor? x_scale, Tensor? smooth, int? rotate, Tensor? swizzled) -> Tensor[]");
  define(library, {"quantized_mm_v2", "quantized_mm_v2.no_grad"},
         "(Tensor[] x, " + shared + "str x_format, SymInt k) -> Tensor");
  define(library, {"grouped_linear", "grouped_linear.no_grad"},
         "(Tensor[] x, " + shared + "str? x_format, SymInt k, Tensor offsets) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
