// Attention over keys and values that are floats or quantized.
#include "ops/attention.h"

#include <cmath>

#include "ops/arguments.h"
#include "ops/operand.h"

namespace qk::ops {
namespace {

// Without a format, `parts` is one tensor of floats. A batch of one serves all of q's.
Page read_page(Call& call, const char* name, const TensorList& parts, const OptionalText& format_key,
               const Attention& p, int64_t dim) {
  const Tensor& data = data_of(call.name(), name, parts);
  if (data.dim() != 4 || (data.size(0) != p.batch && data.size(0) != 1) || data.size(1) != p.kv_heads ||
      data.size(2) != p.keys) {
    call.fail(name, " has shape ", describe(data.sizes()), "; it must be [", p.batch, " or 1, ", p.kv_heads,
              ", ", p.keys, ", columns], with q's batch and k's heads and tokens");
  }
  Page page{p.keys, format_key.has_value()};
  if (format_key) {
    page.quantized = read_operand(call, name, parts, parse_format(call, *format_key), dim).first;
    page.strides = {data.size(0) == 1 ? 0 : page.quantized.layout.rows / std::max<int64_t>(p.batch, 1),
                    p.keys, 1};
    return page;
  }
  if (parts.size() != 1)
    call.fail(name, " has ", parts.size(), " parts, but no format; floats are one tensor");
  call.expect_shape(name, data, {data.size(0), p.kv_heads, p.keys, dim});
  call.matrix(name, data.sizes());
  const DType dtype = call.float_dtype(name, data.scalar_type());
  page.dense = {call.read_heads(name, data, page.strides), dtype};
  return page;
}

// Its first three axes are broadcast where their size is 1.
Mask read_mask(Call& call, const Tensor& given, const Attention& p) {
  const int64_t full[] = {p.batch, p.heads, p.queries, p.keys};
  bool fits = given.dim() == 4 && given.size(3) == p.keys;
  for (int i = 0; fits && i < 3; ++i) fits = given.size(i) == 1 || given.size(i) == full[i];
  if (!fits) {
    call.fail("mask has shape ", describe(given.sizes()), "; it must broadcast to ",
              describe(Sizes(full, 4)));
  }
  Mask mask{};
  mask.is_bool = given.scalar_type() == ScalarType::Bool;
  if (!mask.is_bool) mask.dtype = call.float_dtype("a mask that is not bool", given.scalar_type());
  mask.data = call.read_heads("mask", given, mask.strides);
  return mask;
}

Tensor attention(const Tensor& q, const TensorList& k, const OptionalText& k_format, const TensorList& v,
                 const OptionalText& v_format, int64_t value_dim, const OptionalTensor& mask, bool causal,
                 double scale) {
  Call call("attention", "q", q);
  Attention p = read_queries(call, q);
  const Tensor& keys = data_of("attention", "k", k);
  if (keys.dim() != 4)
    call.fail("k has shape ", describe(keys.sizes()), "; use [batch, heads, tokens, columns]");
  p.kv_heads = keys.size(1), p.keys = keys.size(2), p.value_dim = value_dim;
  const Page k_page = read_page(call, "k", k, k_format, p, p.dim);
  const Page v_page = read_page(call, "v", v, v_format, p, value_dim);
  p.k = &k_page, p.v = &v_page, p.pages = 1;
  return attend(call, p, q, mask, causal, scale);
}

template <class Library>
void bind(Library& library) {
  library.impl("attention", TORCH_BOX(&attention));
  library.impl("attention.no_grad", TORCH_BOX(&attention));
}

}  // namespace

Attention read_queries(Call& call, const Tensor& q) {
  if (q.dim() != 4) call.fail("q has shape ", describe(q.sizes()), "; use [batch, heads, tokens, columns]");
  call.matrix("q", q.sizes());
  Attention p{q.size(0), q.size(1), q.size(2), 0, q.size(3)};
  const DType dtype = call.float_dtype("q", q.scalar_type());
  p.q = {call.read_heads("q", q, p.q_strides), dtype};
  return p;
}

Tensor attend(Call& call, Attention p, const Tensor& q, const OptionalTensor& mask, bool causal,
              double scale) {
  if (p.kv_heads == 0 ? p.heads != 0 : p.heads % p.kv_heads != 0)
    call.fail("q has ", p.heads, " heads and k has ", p.kv_heads, "; k's must divide q's");
  call.matrix("the output", {p.batch, p.queries, p.heads, p.value_dim});
  call.matrix("k, repeated for each head,", {p.batch, p.heads, p.keys, std::max(p.dim, p.value_dim)});
  if (q.is_cuda() && p.dim > cuda::kWidestHead)
    call.fail("q has ", p.dim, " columns; on a GPU the limit is ", cuda::kWidestHead);
  if (!(std::abs(scale) <= kFloatMax)) call.fail("scale is ", scale, "; it must be finite in fp32");
  p.causal = causal, p.scale = static_cast<float>(scale);
  if (mask) p.mask = read_mask(call, *mask, p);
  Tensor out = call.empty({p.batch, p.queries, p.heads, p.value_dim}, q.scalar_type());
  p.out = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch(p);
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  define(library, {"attention", "attention.no_grad"},
         "(Tensor q, Tensor[] k, str? k_format, Tensor[] v, str? v_format, SymInt value_dim, Tensor? mask, "
         "bool causal, float scale) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
