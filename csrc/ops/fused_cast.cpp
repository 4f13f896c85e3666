// rms_norm_quantize, layer_norm_quantize and glu_quantize.
#include "ops/arguments.h"

namespace qk::ops {
namespace {

Cast read_rows(Call& call, const Tensor& x, const Text& format, const OptionalTensor& scale) {
  if (x.dim() == 0) call.fail("x has shape (); it needs at least one dimension");
  return read_cast(call, x, parse_format(call, format), scale);
}

QuantizedTensors quantize_rows(Call& call, const Tensor& x, const RowFunction& function, Cast cast) {
  QuantizedTensors result = allocate_quantized(call, x, cast);
  x.numel() > 0 ? call.launch(FusedCast{function, cast}) : call.launch(cast);
  return result;
}

QuantizedTensors norm_quantize(const char* name, RowFunction::Kind kind, const Tensor& x, const Text& format,
                               const OptionalTensor& scale, const OptionalTensor& residual, double eps,
                               const OptionalTensor& weight, const OptionalTensor& bias) {
  Call call(name, "x", x);
  const Cast cast = read_rows(call, x, format, scale);
  if (!(eps >= 0 && eps <= kFloatMax)) call.fail("eps is ", eps, "; it must be finite and not negative");
  const int64_t cols = cast.layout.cols;
  RowFunction function{kind, call.read_vector("weight", weight, cols), call.read_vector("bias", bias, cols),
                       static_cast<float>(eps)};
  if (residual) {
    call.expect_dtype("residual", *residual, x.scalar_type());
    call.expect_shape("residual", *residual, x.sizes());
    const auto region = [cols](Dense vector) {
      return Call::Region{vector.data, vector.data ? cols * size_of(vector.dtype) : 0};
    };
    function.residual =
        call.write("residual", *residual, true,
                   {input_region(cast), scale_region(cast), region(function.weight), region(function.bias)});
  }
  return quantize_rows(call, x, function, cast);
}

QuantizedTensors rms_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                                   const OptionalTensor& residual, double eps, const OptionalTensor& weight) {
  return norm_quantize("rms_norm_quantize", RowFunction::Kind::rms_norm, x, format, scale, residual, eps,
                       weight, std::nullopt);
}

QuantizedTensors layer_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                                     const OptionalTensor& residual, double eps, const OptionalTensor& weight,
                                     const OptionalTensor& bias) {
  return norm_quantize("layer_norm_quantize", RowFunction::Kind::layer_norm, x, format, scale, residual, eps,
                       weight, bias);
}

QuantizedTensors glu_quantize(const Tensor& gate, const Text& format, const OptionalTensor& scale,
                              const Tensor& up, const Text& activation) {
  Call call("glu_quantize", "gate", gate);
  const Cast cast = read_rows(call, gate, format, scale);
  call.expect_dtype("up", up, gate.scalar_type());
  call.expect_shape("up", up, gate.sizes());
  RowFunction function{};
  function.kind = RowFunction::Kind::glu;
  function.activation = parse_activation(call, activation);
  function.up = call.read("up", up);
  return quantize_rows(call, gate, function, cast);
}

template <class Library>
void bind(Library& library) {
  library.impl("rms_norm_quantize", TORCH_BOX(&rms_norm_quantize));
  library.impl("layer_norm_quantize", TORCH_BOX(&layer_norm_quantize));
  library.impl("glu_quantize", TORCH_BOX(&glu_quantize));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def(
      "rms_norm_quantize(Tensor x, str format, Tensor? scale, Tensor(a!)? residual, float eps, Tensor? "
      "weight) -> (Tensor, Tensor, Tensor)");
  library.def(
      "layer_norm_quantize(Tensor x, str format, Tensor? scale, Tensor(a!)? residual, float eps, Tensor? "
      "weight, Tensor? bias) -> (Tensor, Tensor, Tensor)");
  library.def(
      "glu_quantize(Tensor gate, str format, Tensor? scale, Tensor up, str activation) -> (Tensor, Tensor, "
      "Tensor)");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
