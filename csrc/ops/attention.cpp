// Attention over keys and values that are floats or quantized, in one piece or in pages.
#include <cmath>

#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops {
namespace {

// Without a format, each of `parts` is a page of floats. With one, they are each page's parts in turn.
std::vector<Page> read_pages(Call& call, const char* name, const TensorList& parts,
                             const OptionalText& format_key, const Attention& p, int64_t dim) {
  const Format format = format_key ? parse_format(call, *format_key) : Format{};
  const size_t per_page = format_key ? part_count(format) : 1;
  std::vector<Page> pages;
  for (size_t first = 0; first < parts.size(); first += per_page) {
    const Tensor& data = parts[first];
    if (data.dim() != 4 || data.size(0) != p.batch || data.size(1) != p.kv_heads) {
      call.fail(name, " has shape ", describe(data.sizes()), "; it must be [", p.batch, ", ", p.kv_heads,
                ", tokens, columns], with q's batch and k's heads");
    }
    Page page{data.size(2), format_key.has_value()};
    if (format_key) {
      const TensorList own(parts.begin() + first, parts.begin() + std::min(first + per_page, parts.size()));
      page.quantized = read_operand(call, name, own, format, dim).first;
      page.strides = {p.kv_heads * page.tokens, page.tokens, 1};
    } else {
      call.expect_shape(name, data, {p.batch, p.kv_heads, page.tokens, dim});
      const DType dtype = call.float_dtype(name, data.scalar_type());
      page.dense = {call.read_heads(name, data, page.strides), dtype};
    }
    pages.push_back(page);
  }
  return pages;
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

// The keys are tokens [start, start + keys) of the pages. The result is [batch, queries, heads, value_dim].
Tensor attention(const Tensor& q, const TensorList& k, const OptionalText& k_format, const TensorList& v,
                 const OptionalText& v_format, int64_t value_dim, int64_t start, int64_t keys,
                 const OptionalTensor& mask, bool causal, double scale) {
  Call call("attention", "q", q);
  const Tensor& first = data_of("attention", "k", k);
  if (q.dim() != 4 || first.dim() != 4) {
    call.fail("q has shape ", describe(q.sizes()), " and k ", describe(first.sizes()),
              "; both must be [batch, heads, tokens, columns]");
  }
  Attention p{q.size(0), q.size(1), q.size(2), keys, q.size(3), value_dim, first.size(1)};
  if (p.kv_heads == 0 ? p.heads != 0 : p.heads % p.kv_heads != 0)
    call.fail("q has ", p.heads, " heads and k has ", p.kv_heads, "; k's must divide q's");
  call.matrix("q", q.sizes());
  call.matrix("the output", {p.batch, p.queries, p.heads, value_dim});
  const std::vector<Page> k_pages = read_pages(call, "k", k, k_format, p, p.dim);
  const std::vector<Page> v_pages = read_pages(call, "v", v, v_format, p, value_dim);
  if (k_pages.size() != v_pages.size())
    call.fail("k has ", k_pages.size(), " pages but v has ", v_pages.size(), "; they must match");
  int64_t tokens = 0;
  for (size_t i = 0; i < k_pages.size(); tokens += k_pages[i++].tokens) {
    if (k_pages[i].tokens != v_pages[i].tokens)
      call.fail("k has ", k_pages[i].tokens, " tokens but v has ", v_pages[i].tokens, "; they must match");
    call.matrix("k", {p.batch, p.heads, tokens + k_pages[i].tokens, std::max(p.dim, value_dim)});
  }
  if (start < 0 || keys < 0 || start > tokens || keys > tokens - start)
    call.fail(keys, " keys from token ", start, " on are asked for, but k has ", tokens, " tokens");
  if (!std::isfinite(static_cast<float>(scale))) call.fail("scale is ", scale, "; it must be finite");
  const DType dtype = call.float_dtype("q", q.scalar_type());
  p.q = {call.read_heads("q", q, p.q_strides), dtype};
  p.k = k_pages.data(), p.v = v_pages.data(), p.pages = static_cast<int64_t>(k_pages.size());
  p.start = start, p.causal = causal, p.scale = static_cast<float>(scale);
  if (mask) p.mask = read_mask(call, *mask, p);
  Tensor out = call.empty({p.batch, p.queries, p.heads, value_dim}, q.scalar_type());
  p.out = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch_on_cpu(p);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def(
      "attention(Tensor q, Tensor[] k, str? k_format, Tensor[] v, str? v_format, SymInt value_dim, "
      "SymInt start, SymInt keys, Tensor? mask, bool causal, float scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(qkernels, CPU, library) { library.impl("attention", TORCH_BOX(&attention)); }

}  // namespace qk::ops
