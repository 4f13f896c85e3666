// The operators behind the activation functions of qkernels.compat.trtllm.
#include "compat/trtllm/cuda.h"

#include <tuple>

#include "ops/call.h"

namespace qk::ops {
namespace {

Tensor quantize_tensor(const Tensor& x, const Tensor& scale) {
  Call call("quantize_tensor", "x", x);
  call.matrix("x", x.sizes());
  trtllm::TensorCast p{call.read_floats("x", x), x.numel(), call.read_fp32("scale", scale, 1), nullptr};
  Tensor codes = call.empty(x.sizes(), ScalarType::Char);
  p.data = static_cast<int8_t*>(codes.mutable_data_ptr());
  if (p.count > 0) call.launch(p);
  return codes;
}

// The codes, the rows' scales and the rows' sums. A result that was not asked for is empty.
std::tuple<Tensor, Tensor, Tensor> quantize_rows(const Tensor& x, const OptionalTensor& scale,
                                                 const OptionalTensor& clamp_val, bool sums,
                                                 const OptionalText& norm, const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps) {
  const bool centred = norm == "layer_norm";
  Call call(!norm     ? "quantize_per_token"
            : centred ? "smooth_quant_layer_norm"
                      : "smooth_quant_rms_norm",
            "x", x);
  if (norm && !centred && norm != "rms_norm")
    call.fail("norm is '", *norm, "'; it must be rms_norm or layer_norm");
  if (!(eps >= 0 && eps <= kFloatMax)) call.fail("eps is ", eps, "; it must be finite and not negative");
  if (x.dim() == 0) call.fail("x has shape (); it needs at least one dimension");
  Shape shape = shape_of(x);
  const auto [rows, cols] = call.matrix("x", shape);
  trtllm::RowCast p{call.read_floats("x", x), rows, cols, norm.has_value()};
  p.norm = {centred ? RowFunction::Kind::layer_norm : RowFunction::Kind::rms_norm,
            call.read_vector("weight", weight, cols), call.read_vector("bias", bias, cols),
            static_cast<float>(eps)};
  if (clamp_val) p.limits = call.read_fp32("clamp_val", *clamp_val, 2);
  if (scale) p.scale = call.read_fp32("scale", *scale, 1);

  Tensor codes = call.empty(shape, ScalarType::Char);
  shape.back() = 1;
  Tensor row_scales = call.empty(scale ? Shape{0} : shape, ScalarType::Float);
  Tensor row_sums = call.empty(sums ? shape : Shape{0}, ScalarType::Float);
  p.data = static_cast<int8_t*>(codes.mutable_data_ptr());
  if (!scale) p.row_scales = static_cast<float*>(row_scales.mutable_data_ptr());
  if (sums) p.row_sums = static_cast<float*>(row_sums.mutable_data_ptr());
  if (rows > 0 && (cols > 0 || !scale || sums)) call.launch(p);
  return {codes, row_scales, row_sums};
}

template <class Library>
void bind(Library& library) {
  library.impl("trtllm_quantize_tensor", TORCH_BOX(&quantize_tensor));
  library.impl("trtllm_quantize_rows", TORCH_BOX(&quantize_rows));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def("trtllm_quantize_tensor(Tensor x, Tensor scale) -> Tensor");
  library.def(
      "trtllm_quantize_rows(Tensor x, Tensor? scale, Tensor? clamp_val, bool sums, str? norm, Tensor? "
      "weight, "
      "Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
