// rms_norm_quantize, layer_norm_quantize and glu_quantize.
#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops {
namespace {

Cast read_rows(Call& call, const Tensor& x, const Text& format, const OptionalTensor& scale,
               const OptionalTensor& zero_point) {
  if (x.dim() == 0) call.fail("x has shape (); it needs at least one dimension");
  return read_cast(call, x, parse_format(call, format), scale, zero_point);
}

PartTuple quantize_rows(Call& call, const Tensor& x, const RowFunction& function, Cast cast) {
  PartTuple result = as_tuple(call, allocate_parts(call, x, false, cast));
  x.numel() > 0 ? call.launch(FusedCast{function, cast}) : call.launch(cast);
  return result;
}

PartTuple norm_quantize(const char* name, RowFunction::Kind kind, const Tensor& x, const Text& format,
                        const OptionalTensor& scale, const OptionalTensor& zero_point,
                        const OptionalTensor& residual, double eps, const OptionalTensor& weight,
                        const OptionalTensor& bias) {
  Call call(name, "x", x);
  const Cast cast = read_rows(call, x, format, scale, zero_point);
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
    function.residual = call.write("residual", *residual, true,
                                   {input_region(cast), scale_region(cast), zero_point_region(cast),
                                    region(function.weight), region(function.bias)});
  }
  return quantize_rows(call, x, function, cast);
}

template <class Library>
void bind(Library& library) {
  library.impl("rms_norm_quantize_v2", TORCH_BOX(&rms_norm_quantize));
  library.impl("layer_norm_quantize_v2", TORCH_BOX(&layer_norm_quantize));
  library.impl("glu_quantize_v2", TORCH_BOX(&glu_quantize));
}

}  // namespace

PartTuple rms_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                            const OptionalTensor& zero_point, const OptionalTensor& residual, double eps,
                            const OptionalTensor& weight) {
  return norm_quantize("rms_norm_quantize", RowFunction::Kind::rms_norm, x, format, scale, zero_point,
                       residual, eps, weight, std::nullopt);
}

PartTuple layer_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                              const OptionalTensor& zero_point, const OptionalTensor& residual, double eps,
                              const OptionalTensor& weight, const OptionalTensor& bias) {
  return norm_quantize("layer_norm_quantize", RowFunction::Kind::layer_norm, x, format, scale, zero_point,
                       residual, eps, weight, bias);
}

PartTuple glu_quantize(const Tensor& gate, const Text& format, const OptionalTensor& scale,
                       const OptionalTensor& zero_point, const Tensor& up, const Text& activation) {
  Call call("glu_quantize", "gate", gate);
  const Cast cast = read_rows(call, gate, format, scale, zero_point);
  call.expect_dtype("up", up, gate.scalar_type());
  call.expect_shape("up", up, gate.sizes());
  RowFunction function{};
  function.kind = RowFunction::Kind::glu;
  function.activation = parse_activation(call, activation);
  function.up = call.read("up", up);
  return quantize_rows(call, gate, function, cast);
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string cast = "str format, Tensor? scale, Tensor? zero_point, ",
                    parts = ") -> (Tensor, Tensor, Tensor)";
  const std::string norm = "(Tensor x, " + cast + "Tensor(a!)? residual, float eps, Tensor? weight";
  define(library, {"rms_norm_quantize_v2"}, norm + parts);
  define(library, {"layer_norm_quantize_v2"}, norm + ", Tensor? bias" + parts);
  define(library, {"glu_quantize_v2"}, "(Tensor gate, " + cast + "Tensor up, str activation" + parts);
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
