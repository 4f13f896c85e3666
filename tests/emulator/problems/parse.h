// The problems of csrc/problems, from a request.
#pragma once

#include "request.h"

namespace qk::emulator {

// `q` is the QTensor to fill. For fake quantization it has a layout and no tensors.
inline Cast cast_of(Request& r) {
  Cast cast{r.layout("q"), r.dense("x"), r.input<float>("smooth")};
  if (r.has("rotate")) cast.rotate = static_cast<int32_t>(r.integer("rotate"));
  cast.given = {r.input("given"), r.has("per_block"), r.input<int8_t>("given_zero_point"),
                r.has("zero_point_per_block")};
  cast.out = {r.output<uint8_t>("q.data"), r.output("q.scale"), r.output<float>("q.global_scale"),
              r.output<int8_t>("q.zero_point")};
  cast.values = r.output(r.has("in_place") ? "x" : "values");
  return cast;
}

inline FusedCast fused_of(Request& r) {
  using Kind = RowFunction::Kind;
  const std::string& name = r.text("function");
  RowFunction function{name == "glu" ? Kind::glu : name == "rms_norm" ? Kind::rms_norm : Kind::layer_norm};
  function.weight = r.dense("weight");
  function.bias = r.dense("bias");
  function.eps = r.has("eps") ? r.real("eps") : 0.0f;
  function.residual = r.output("residual");
  function.up = r.input("up");
  function.activation = r.activation("activation");
  return {function, cast_of(r)};
}

inline Product product_of(Request& r) {
  Product p{};
  p.w = r.quantized("w");
  p.m = r.integer("m");
  p.n = p.w.layout.rows;
  p.k = p.w.layout.cols;
  p.x_is_quantized = r.has("x.format");
  if (p.x_is_quantized) p.x = r.quantized("x");
  p.x_dense = r.dense("x");
  p.bias = r.dense("bias");
  p.activation = r.activation("activation");
  p.out = r.output("out");
  p.out_dtype = r.dtype("out");
  return p;
}

inline Dequantize dequantize_of(Request& r) { return {r.quantized("q"), r.output("out"), r.dtype("out")}; }

inline Hadamard hadamard_of(Request& r) {
  return {r.dense("x"), r.integer("count"), static_cast<int32_t>(r.integer("size")), r.output("out")};
}

inline Embedding embedding_of(Request& r) {
  return {r.quantized("q"),   r.input("ids"),  r.text("ids.dtype") == "int64",
          r.integer("count"), r.output("out"), r.dtype("out")};
}

inline GroupedProduct grouped_of(Request& r) {
  return {product_of(r), r.integer("groups"), r.input<int32_t>("offsets")};
}

}  // namespace qk::emulator
