// Codes to values: dequantize for a whole tensor, and embedding for chosen rows.
#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops {
namespace {

// A GPU could not do this without waiting, so there a bad id gives a row of NaN.
void check_ids(const Embedding& lookup) {
  const int64_t rows = lookup.q.layout.rows;
  for (int64_t i = 0; i < lookup.count; ++i) {
    if (lookup.id(i) < 0 || lookup.id(i) >= rows) {
      throw std::out_of_range("embedding: an id is " + std::to_string(lookup.id(i)) + ", but w has " +
                              std::to_string(rows) + " rows; ids must be at least 0 and below that");
    }
  }
}

Tensor embedding(const Tensor& ids, const TensorList& w, const Text& format, int64_t cols,
                 OptionalDType out_dtype) {
  Call call("embedding", "ids", ids);
  const Sizes table = data_of("embedding", "w", w).sizes();
  if (table.size() != 2) call.fail("w has ", table.size(), " dimensions; it must be a matrix, [N, K]");
  if (ids.scalar_type() != ScalarType::Int && ids.scalar_type() != ScalarType::Long)
    call.fail("ids is ", describe(ids.scalar_type()), "; it must be torch.int32 or torch.int64");
  const ScalarType dtype = out_dtype.value_or(ScalarType::Float);
  Embedding lookup{};
  lookup.q = read_operand(call, "w", w, parse_format(call, format), cols).first;
  lookup.out_dtype = call.float_dtype("out_dtype", dtype);
  Shape shape = shape_of(ids);
  shape.push_back(cols);
  lookup.count = call.matrix("the output", shape).rows;
  lookup.ids = call.read("ids", ids);
  lookup.ids_are_int64 = ids.scalar_type() == ScalarType::Long;
  if (!ids.is_cuda()) check_ids(lookup);
  Tensor out = call.empty(shape, dtype);
  lookup.out = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch(lookup);
  return out;
}

template <class Library>
void bind(Library& library) {
  library.impl("dequantize_v2", TORCH_BOX(&dequantize));
  library.impl("embedding", TORCH_BOX(&embedding));
}

}  // namespace

Tensor dequantize(const TensorList& parts, const Text& format, int64_t cols, OptionalDType wanted) {
  const Tensor& data = data_of("dequantize", "q", parts);
  Call call("dequantize", "q.data", data);
  const ScalarType dtype = wanted.value_or(ScalarType::Float);
  const DType out_dtype = call.float_dtype("dtype", dtype);
  const Operand q = read_operand(call, "q", parts, parse_format(call, format), cols);
  if (data.dim() == 0 && cols != 1) call.fail("q.data has no dimensions, so cols must be 1, not ", cols);
  Tensor out = data.dim() == 0 ? call.empty({}, dtype) : call.empty(data.sizes(), cols, dtype);
  if (out.numel() == 0) return out;
  auto* const values = static_cast<uint8_t*>(out.mutable_data_ptr());
  if (const auto all = as_one_matrix(q)) {
    call.launch(Dequantize{*all, values, out_dtype});
  } else {
    const int64_t bytes = q.first.layout.rows * cols * size_of(out_dtype);
    for (int64_t i = 0; i < q.count; ++i)
      call.launch(Dequantize{q.first.matrix(i), values + i * bytes, out_dtype});
  }
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def("dequantize_v2(Tensor[] q, str format, SymInt cols, ScalarType? dtype) -> Tensor");
  library.def("embedding(Tensor ids, Tensor[] w, str format, SymInt cols, ScalarType? out_dtype) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
