// A Llama-like decoder block as two operators, one on each side of its attention. They are for qk.fuse, which
// has them to spare a small model the Python and dispatch between some thirty of torch's.
#include "problems/decoder.h"

#include "ops/arguments.h"
#include "ops/projections.h"

namespace qk::ops {
namespace {

// A block's input, [batch, tokens, cols]. Every other float argument must have its dtype.
struct Hidden {
  Call& call;
  const Tensor& tensor;
  Dense values;
  int64_t batch, tokens, rows, cols;

  Hidden(Call& call, const Tensor& x) : call(call), tensor(x), values(call.read_floats("x", x)) {
    if (x.dim() != 3 || x.numel() == 0)
      call.fail("x has shape ", describe(x.sizes()), "; it must be [batch, tokens, columns], and not empty");
    batch = x.size(0), tokens = x.size(1), rows = call.matrix("x", x.sizes()).rows, cols = x.size(2);
  }

  const void* read(const char* name, const Tensor& other, Sizes shape) const {
    call.expect_dtype(name, other, tensor.scalar_type());
    call.expect_shape(name, other, shape);
    return call.read(name, other);
  }

  RmsNorm norm(const char* name, const OptionalTensor& weight, int64_t width, double eps) const {
    return {weight ? read(name, *weight, {width}) : nullptr, static_cast<float>(eps)};
  }

  void* temporary(int64_t width) const { return call.temporary(rows * width * size_of(values.dtype)); }
};

// Returns the queries, and writes the tokens' keys and values from `position` on. All three are
// [batch, heads, tokens, dim], normalised and turned by the rotary embedding.
Tensor before_attention(const Tensor& x, const Tensor& norm, const OptionalTensor& q_norm,
                        const OptionalTensor& k_norm, double eps, const TensorList& tensors,
                        const std::vector<Text>& formats, const Shape& options, const Tensor& cos,
                        const Tensor& sin, const Tensor& keys, const Tensor& values, int64_t position) {
  Call call("before_attention", "x", x);
  const Hidden hidden(call, x);
  const int64_t batch = hidden.batch, tokens = hidden.tokens;
  if (keys.dim() != 4 || keys.size(0) != batch || keys.numel() == 0 || keys.size(3) % 2 != 0 ||
      position < 0 || position > keys.size(2) - tokens) {
    call.fail("keys has shape ", describe(keys.sizes()), "; it must be [", batch,
              ", heads, tokens, an even size], with room for ", tokens, " tokens from ", position, " on");
  }
  const int64_t kv_heads = keys.size(1), room = keys.size(2), dim = keys.size(3);
  call.expect_dtype("keys", keys, x.scalar_type());
  call.expect_dtype("values", values, x.scalar_type());
  call.expect_shape("values", values, keys.sizes());
  ProjectionReader reader(call, tensors, formats, options, 3);
  const Projection q = reader.next("q", hidden.rows, hidden.cols),
                   k = reader.next("k", hidden.rows, hidden.cols),
                   v = reader.next("v", hidden.rows, hidden.cols);
  if (q.outputs() % dim != 0 || k.outputs() != kv_heads * dim || v.outputs() != kv_heads * dim) {
    call.fail("q, k and v have ", q.outputs(), ", ", k.outputs(), " and ", v.outputs(),
              " outputs, which do not fit keys of shape ", describe(keys.sizes()));
  }
  const int64_t heads = q.outputs() / dim, angles = cos.dim() == 3 && cos.size(0) == 1 ? 1 : batch;
  const DType dtype = hidden.values.dtype;
  const void* const cosines = hidden.read("cos", cos, {angles, tokens, dim});
  const void* const sines = hidden.read("sin", sin, {angles, tokens, dim});
  const RmsNorm x_norm = hidden.norm("norm", norm, hidden.cols, eps);
  const RmsNorm of_q = hidden.norm("q_norm", q_norm, dim, eps),
                of_k = hidden.norm("k_norm", k_norm, dim, eps);
  const auto place = [&](const char* name, const Tensor& cache) {
    return static_cast<uint8_t*>(call.write(name, cache, true, {})) + position * dim * size_of(dtype);
  };
  void *const key_place = place("keys", keys), *const value_place = place("values", values);
  Tensor queries = call.empty({batch, heads, tokens, dim}, x.scalar_type());

  void *const normed = hidden.temporary(hidden.cols), *const raw_q = hidden.temporary(q.outputs());
  void *const raw_k = hidden.temporary(k.outputs()), *const raw_v = hidden.temporary(v.outputs());
  call.launch_on_cpu(
      AddNorm{dtype, hidden.rows, hidden.cols, hidden.values.data, nullptr, nullptr, x_norm, normed});
  project(call, {normed, dtype}, {{q, raw_q}, {k, raw_k}, {v, raw_v}});
  const auto split = [&](const void* raw, int64_t count, RmsNorm head_norm, bool turns, void* out,
                         int64_t length) {
    return Rotary{dtype,     batch,
                  tokens,    count,
                  dim,       raw,
                  head_norm, turns ? cosines : nullptr,
                  sines,     angles == 1 ? 0 : tokens * dim,
                  out,       {count * length * dim, length * dim, dim}};
  };
  call.launch_on_cpu(split(raw_q, heads, of_q, true, queries.mutable_data_ptr(), tokens));
  call.launch_on_cpu(split(raw_k, kv_heads, of_k, true, key_place, room));
  call.launch_on_cpu(split(raw_v, kv_heads, {}, false, value_place, room));
  call.copy_back();
  return queries;
}

// With h = x + o(attended) and n = norm(h), returns h + down(activation(gate(n)) * up(n)). `attended` is
// [batch, tokens, heads, dim].
Tensor after_attention(const Tensor& x, const Tensor& attended, const Tensor& norm, double eps,
                       const TensorList& tensors, const std::vector<Text>& formats, const Shape& options,
                       const Text& activation) {
  Call call("after_attention", "x", x);
  const Hidden hidden(call, x);
  if (attended.dim() != 4 || attended.numel() == 0) {
    call.fail("attended has shape ", describe(attended.sizes()),
              "; it must be [batch, tokens, heads, dim], and not empty");
  }
  const int64_t rows = hidden.rows, cols = hidden.cols, heads = attended.size(2), dim = attended.size(3);
  const DType dtype = hidden.values.dtype;
  call.matrix("attended", attended.sizes());
  const Dense mixed{hidden.read("attended", attended, {hidden.batch, hidden.tokens, heads, dim}), dtype};
  ProjectionReader reader(call, tensors, formats, options, 4);
  const Projection o = reader.next("o", rows, heads * dim), gate = reader.next("gate", rows, cols),
                   up = reader.next("up", rows, cols), down = reader.next("down", rows, gate.outputs());
  if (o.outputs() != cols || down.outputs() != cols || up.outputs() != gate.outputs()) {
    call.fail("o, gate, up and down have ", o.outputs(), ", ", gate.outputs(), ", ", up.outputs(), " and ",
              down.outputs(), " outputs; o and down need x's ", cols, ", and up as many as gate");
  }
  const RmsNorm h_norm = hidden.norm("norm", norm, cols, eps);
  const Activation gating = parse_activation(call, activation);
  Tensor result = call.empty(x.sizes(), x.scalar_type());

  void *const out = result.mutable_data_ptr(), *const step = hidden.temporary(cols);
  void *const gates = hidden.temporary(gate.outputs()), *const ups = hidden.temporary(up.outputs());
  project(call, mixed, {{o, out}});
  call.launch_on_cpu(AddNorm{dtype, rows, cols, hidden.values.data, out, out, h_norm, step});
  project(call, {step, dtype}, {{gate, gates}, {up, ups}});
  call.launch_on_cpu(Gate{dtype, rows * gate.outputs(), gates, ups, gating});
  project(call, {gates, dtype}, {{down, step}});
  call.launch_on_cpu(AddNorm{dtype, rows, cols, out, step, out, {}, nullptr});
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string layers = "float eps, Tensor[] tensors, str[] formats, int[] options, ";
  define(library, {"before_attention"},
         "(Tensor x, Tensor norm, Tensor? q_norm, Tensor? k_norm, " + layers +
             "Tensor cos, Tensor sin, Tensor(a!) keys, Tensor(b!) values, int position) -> Tensor");
  define(library, {"after_attention"},
         "(Tensor x, Tensor attended, Tensor norm, " + layers + "str activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(qkernels, CPU, library) {
  library.impl("before_attention", TORCH_BOX(&before_attention));
  library.impl("after_attention", TORCH_BOX(&after_attention));
}

}  // namespace qk::ops
