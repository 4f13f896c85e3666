// quantize, dequantize and fake_quantize.
#include "ops/arguments.h"

namespace qk::ops {
namespace {

QuantizedTensors quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                          const OptionalTensor& smooth) {
  Call call("quantize", "x", x);
  Cast cast = read_cast(call, x, parse_format(call, format), scale, smooth);
  QuantizedTensors result = allocate_quantized(call, x, cast);
  call.launch(cast);
  return result;
}

Tensor dequantize(const Tensor& data, const Tensor& scale, const OptionalTensor& global_scale,
                  const Text& format, int64_t cols, std::optional<ScalarType> wanted) {
  Call call("dequantize", "data", data);
  const ScalarType dtype = wanted.value_or(ScalarType::Float);
  const DType out_dtype = call.float_dtype("dtype", dtype);
  const Quantized q =
      read_quantized(call, "data", data, scale, global_scale, parse_format(call, format), cols);
  Shape shape = shape_of(data);
  if (!shape.empty()) shape.back() = cols;
  if (shape.empty() && cols != 1) call.fail("data has no dimensions, so cols must be 1, not ", cols);
  Tensor out = call.empty(shape, dtype);
  if (out.numel() > 0) call.launch(Dequantize{q, out.mutable_data_ptr(), out_dtype});
  return out;
}

Tensor fake_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale) {
  Call call("fake_quantize", "x", x);
  Cast cast = read_cast(call, x, parse_format(call, format), scale);
  Tensor out = call.empty(x.sizes(), x.scalar_type());
  cast.values = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch(cast);
  return out;
}

void fake_quantize_into(const Tensor& x, const Text& format, const OptionalTensor& scale, const Tensor& out) {
  Call call("fake_quantize", "x", x);
  Cast cast = read_cast(call, x, parse_format(call, format), scale);
  call.expect_dtype("out", out, x.scalar_type());
  call.expect_shape("out", out, x.sizes());
  Call::Region input = input_region(cast);
  input.may_coincide = true;
  cast.values = call.write("out", out, false, {input, scale_region(cast)});
  if (out.numel() > 0) call.launch(cast);
}

template <class Library>
void bind(Library& library) {
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("fake_quantize", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize.no_grad", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize_into", TORCH_BOX(&fake_quantize_into));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def("quantize(Tensor x, str format, Tensor? scale, Tensor? smooth) -> (Tensor, Tensor, Tensor)");
  library.def(
      "dequantize(Tensor data, Tensor scale, Tensor? global_scale, str format, SymInt cols, ScalarType? "
      "dtype) -> Tensor");
  library.def("fake_quantize(Tensor x, str format, Tensor? scale) -> Tensor");
  library.def("fake_quantize.no_grad(Tensor x, str format, Tensor? scale) -> Tensor");
  library.def("fake_quantize_into(Tensor x, str format, Tensor? scale, Tensor(a!) out) -> ()");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
