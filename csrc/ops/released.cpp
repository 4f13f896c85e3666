// The operators of version 0.1, which stored programs call. Their schemas must never change. Each passes its
// arguments on to the operator with `_v2` after its name. None can take or return zero points, so those that
// would have to refuse such a format.
//
// The later forms are not overloads, because torch finds an overload by trying each, at up to 400 µs a miss.
#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops::released {
namespace {

using std::nullopt;

Format carried_format(const char* op, const Tensor& first, const Text& key) {
  const Call call(op, "x", first);
  const Format format = parse_format(call, key);
  if (format.has_zero_point)
    call.fail("'", key, "' has a zero_point, which this operator cannot carry; call its _v2 form");
  return format;
}

// A format without a global scale leaves that argument out or, as quantize returns it, empty.
TensorList parts_of(const char* op, const Text& key, const Tensor& data, const Tensor& scale,
                    const OptionalTensor& global_scale) {
  if (carried_format(op, data, key).scale.is_two_level() && global_scale) return {data, scale, *global_scale};
  return {data, scale};
}

PartTuple quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                   const OptionalTensor& smooth) {
  carried_format("quantize", x, format);
  return as_tuple(Call("quantize", "x", x), ops::quantize(x, format, scale, nullopt, smooth, nullopt, false));
}

Tensor dequantize(const Tensor& data, const Tensor& scale, const OptionalTensor& global_scale,
                  const Text& format, int64_t cols, OptionalDType dtype) {
  return ops::dequantize(parts_of("dequantize", format, data, scale, global_scale), format, cols, dtype);
}

Tensor fake_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale) {
  return ops::fake_quantize(x, format, scale, nullopt);
}

void fake_quantize_into(const Tensor& x, const Text& format, const OptionalTensor& scale, const Tensor& out) {
  ops::fake_quantize_into(x, format, scale, nullopt, out);
}

PartTuple rms_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                            const OptionalTensor& residual, double eps, const OptionalTensor& weight) {
  carried_format("rms_norm_quantize", x, format);
  return ops::rms_norm_quantize(x, format, scale, nullopt, residual, eps, weight);
}

PartTuple layer_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                              const OptionalTensor& residual, double eps, const OptionalTensor& weight,
                              const OptionalTensor& bias) {
  carried_format("layer_norm_quantize", x, format);
  return ops::layer_norm_quantize(x, format, scale, nullopt, residual, eps, weight, bias);
}

PartTuple glu_quantize(const Tensor& gate, const Text& format, const OptionalTensor& scale, const Tensor& up,
                       const Text& activation) {
  carried_format("glu_quantize", gate, format);
  return ops::glu_quantize(gate, format, scale, nullopt, up, activation);
}

Tensor linear(const Tensor& x, const Tensor& w, OptionalDType out_dtype, const OptionalTensor& bias,
              const OptionalText& activation, const Text& w_format, const Tensor& w_scale,
              const OptionalTensor& w_global_scale, const OptionalText& x_format,
              const OptionalTensor& x_scale, const OptionalTensor& smooth) {
  return ops::linear(x, parts_of("linear", w_format, w, w_scale, w_global_scale), w_format, bias, activation,
                     out_dtype, x_format, x_scale, nullopt, smooth, nullopt);
}

Tensor quantized_mm(const Tensor& x, const Tensor& w, OptionalDType out_dtype, const OptionalTensor& bias,
                    const OptionalText& activation, const Text& w_format, const Tensor& w_scale,
                    const OptionalTensor& w_global_scale, const Text& x_format, const Tensor& x_scale,
                    const OptionalTensor& x_global_scale, int64_t k) {
  return ops::quantized_mm(parts_of("linear", x_format, x, x_scale, x_global_scale),
                           parts_of("linear", w_format, w, w_scale, w_global_scale), w_format, bias,
                           activation, out_dtype, x_format, k);
}

template <class Library>
void bind(Library& library) {
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("fake_quantize", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize.no_grad", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize_into", TORCH_BOX(&fake_quantize_into));
  library.impl("rms_norm_quantize", TORCH_BOX(&rms_norm_quantize));
  library.impl("layer_norm_quantize", TORCH_BOX(&layer_norm_quantize));
  library.impl("glu_quantize", TORCH_BOX(&glu_quantize));
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("linear.no_grad", TORCH_BOX(&linear));
  library.impl("quantized_mm", TORCH_BOX(&quantized_mm));
  library.impl("quantized_mm.no_grad", TORCH_BOX(&quantized_mm));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string cast = "(Tensor x, str format, Tensor? scale", parts = ") -> (Tensor, Tensor, Tensor)";
  define(library, {"quantize"}, cast + ", Tensor? smooth" + parts);
  define(library, {"dequantize"},
         "(Tensor data, Tensor scale, Tensor? global_scale, str format, SymInt cols, ScalarType? dtype) -> "
         "Tensor");
  define(library, {"fake_quantize", "fake_quantize.no_grad"}, cast + ") -> Tensor");
  define(library, {"fake_quantize_into"}, cast + ", Tensor(a!) out) -> ()");

  const std::string norm = cast + ", Tensor(a!)? residual, float eps, Tensor? weight";
  define(library, {"rms_norm_quantize"}, norm + parts);
  define(library, {"layer_norm_quantize"}, norm + ", Tensor? bias" + parts);
  define(library, {"glu_quantize"},
         "(Tensor gate, str format, Tensor? scale, Tensor up, str activation" + parts);

  const std::string product =
      "(Tensor x, Tensor w, ScalarType? out_dtype, Tensor? bias, str? activation, "
      "str w_format, Tensor w_scale, Tensor? w_global_scale, ";
  define(library, {"linear", "linear.no_grad"},
         product + "str? x_format, Tensor? x_scale, Tensor? smooth) -> Tensor");
  define(library, {"quantized_mm", "quantized_mm.no_grad"},
         product + "str x_format, Tensor x_scale, Tensor? x_global_scale, SymInt k) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops::released
