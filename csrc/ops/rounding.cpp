// The inner loops of qkernels/algorithms/rounding. They run on the CPU, and are never traced.
#include "problems/rounding.h"

#include "ops/arguments.h"

namespace qk::ops {
namespace {

Matrix whole_matrix(const Call& call, const char* name, const Tensor& tensor) {
  if (tensor.dim() != 2 || tensor.numel() == 0)
    call.fail(name, " has shape ", describe(tensor.sizes()), "; it must be a matrix that is not empty");
  return call.matrix(name, tensor.sizes());
}

// Gives each block's stored scale as int32, its multiplier and its zero point.
TensorList search_scales(const Tensor& w, const Text& key, const Tensor& importance, double global_scale) {
  Call call("_search_scales", "w", w);
  const auto [rows, cols] = whole_matrix(call, "w", w);
  const Layout layout = layout_of(parse_format(call, key), rows, cols);
  const auto empty = [&](ScalarType dtype) {
    return call.empty({layout.row_blocks, layout.col_blocks}, dtype);
  };
  const TensorList out{empty(ScalarType::Int), empty(ScalarType::Float), empty(ScalarType::Char)};
  call.launch_on_cpu(ScaleSearch{
      call.read_floats("w", w), layout, call.read_fp32("importance", importance, cols),
      static_cast<float>(global_scale), static_cast<int32_t*>(out[0].mutable_data_ptr()),
      static_cast<float*>(out[1].mutable_data_ptr()), static_cast<int8_t*>(out[2].mutable_data_ptr())});
  return out;
}

Tensor round_columns(const Tensor& target, const Tensor& base, const Tensor& coupling, const Text& key,
                     const Tensor& multiplier, const OptionalTensor& zero_point) {
  Call call("_round_columns", "target", target);
  const Matrix size = whole_matrix(call, "target", target);
  call.matrix("coupling", {size.rows, size.rows});
  const auto read = [&](const char* name, const Tensor& tensor) {
    return call.read_fp32(name, tensor, size.rows * size.cols);
  };
  Tensor out = call.empty(target.sizes(), ScalarType::Float);
  call.launch_on_cpu(ColumnRounding{
      parse_format(call, key).element, size.rows, size.cols, read("target", target), read("base", base),
      read("multiplier", multiplier), zero_point ? read("zero_point", *zero_point) : nullptr,
      call.read_fp32("coupling", coupling, size.rows * size.rows),
      static_cast<float*>(out.mutable_data_ptr())});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def("_search_scales(Tensor w, str format, Tensor importance, float global_scale) -> Tensor[]");
  library.def(
      "_round_columns(Tensor target, Tensor base, Tensor coupling, str format, Tensor multiplier, "
      "Tensor? zero_point) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(qkernels, CPU, library) {
  library.impl("_search_scales", TORCH_BOX(&search_scales));
  library.impl("_round_columns", TORCH_BOX(&round_columns));
}

}  // namespace qk::ops
