// The operators behind qk.hf.QuantizedCache. Tokens are numbered from the start of the first page.
#include "ops/cache.h"

#include <array>
#include <utility>

#include "ops/arguments.h"
#include "ops/attention.h"
#include "ops/operand.h"

namespace qk::ops {
namespace {

constexpr int64_t kTokenUnit = 16;  // It aligns every part of every head.

// What a token takes of its codes, scales and zero points.
std::array<int64_t, 3> part_bytes(const Layout& layout) {
  return {layout.row_bytes, layout.col_blocks * layout.scale.bytes(),
          layout.has_zero_point ? layout.col_blocks : 0};
}

template <bool kWritable>
std::array<uint8_t*, 3> part_pointers(const Parts<kWritable>& parts) {
  const auto bytes = [](const void* part) { return static_cast<uint8_t*>(const_cast<void*>(part)); };
  return {bytes(parts.data), bytes(parts.scale), bytes(parts.zero_point)};
}

int64_t columns_of(const Call& call, const char* name, const Tensor& x) {
  if (x.dim() != 4)
    call.fail(name, " has shape ", describe(x.sizes()), "; use [batch, heads, tokens, columns]");
  return x.size(3);
}

void cache_write(const Tensor& k, const Tensor& v, const TensorList& pages, const Text& format,
                 int64_t first) {
  Call call("QuantizedCache", "k", k);
  const CachePages cache(call, pages.data(), pages.size(), parse_format(call, format),
                         columns_of(call, "k", k), columns_of(call, "v", v));
  const int64_t count = k.size(2);
  call.expect_shape("k", k, {cache.batch, cache.heads, count, k.size(3)});
  call.expect_shape("v", v, {cache.batch, cache.heads, count, v.size(3)});
  cache.check_tokens(first, count);
  const Dense keys = call.read_floats("k", k), values = call.read_floats("v", v);
  cache.write(CachePages::kKeys, keys, first, count);
  cache.write(CachePages::kValues, values, first, count);
}

Tensor cache_read(const TensorList& pages, const Text& format, int64_t dim, int64_t value_dim, int64_t first,
                  int64_t count, bool values, std::optional<ScalarType> dtype) {
  Call call("QuantizedCache", "a page", data_of("QuantizedCache", "pages", pages));
  const CachePages cache(call, pages.data(), pages.size(), parse_format(call, format), dim, value_dim);
  cache.check_tokens(first, count);
  const ScalarType type = dtype.value_or(ScalarType::Float);
  const DType out_dtype = call.float_dtype("dtype", type);
  Tensor out = call.empty({cache.batch, cache.heads, count, values ? value_dim : dim}, type);
  cache.read(values ? CachePages::kValues : CachePages::kKeys, out.mutable_data_ptr(), out_dtype, first,
             count);
  return out;
}

Tensor cache_attention(const Tensor& q, const TensorList& pages, const Text& format, int64_t dim,
                       int64_t value_dim, int64_t first, int64_t count, const OptionalTensor& mask,
                       bool causal, double scale) {
  Call call("attention", "q", q);
  Attention p = read_queries(call, q);
  const CachePages cache(call, pages.data(), pages.size(), parse_format(call, format), dim, value_dim);
  call.expect_shape("q", q, {cache.batch, p.heads, p.queries, dim});
  cache.check_tokens(first, count);
  cache.attach(p, first, count);
  return attend(call, p, q, mask, causal, scale);
}

template <class Library>
void bind(Library& library) {
  library.impl("cache_write", TORCH_BOX(&cache_write));
  library.impl("cache_read", TORCH_BOX(&cache_read));
  library.impl("cache_attention", TORCH_BOX(&cache_attention));
}

}  // namespace

CachePages::CachePages(Call& call, const Tensor* pages, size_t count, const Format& format, int64_t dim,
                       int64_t value_dim)
    : call_(call), format_(format) {
  if (format.block_rows != 1 || format.scale.is_two_level())
    call.fail("the format has a scale that tokens share; each must have its own");
  if (count == 0 || pages[0].dim() != 4) call.fail("there must be a page, of four dimensions");
  if (std::min(dim, value_dim) < 1 || std::max(dim, value_dim) > kMaxElements)
    call.fail("keys and values have ", dim, " and ", value_dim, " columns; each needs from 1 to 2^44");
  batch = pages[0].size(0), heads = pages[0].size(1);
  const Layout one_token[] = {layout_of(format, 1, dim), layout_of(format, 1, value_dim)};
  int64_t starts[2][3], token_bytes = 0;
  for (int part = 0; part < 3; ++part) {
    for (const Side side : {kKeys, kValues})
      starts[side][part] = std::exchange(token_bytes, token_bytes + part_bytes(one_token[side])[part]);
  }
  for (std::vector<Page>& side : pages_) side.reserve(count);
  for (const Tensor* page = pages; page != pages + count; ++page) {
    const int64_t tokens = page->dim() == 4 ? page->size(2) : 0;
    call.expect_dtype("a page", *page, ScalarType::Byte);
    call.expect_shape("a page", *page, {batch, heads, tokens, token_bytes});
    call.matrix("a page", {std::max<int64_t>(batch, 1), std::max<int64_t>(heads, 1), tokens, token_bytes});
    // Not a copy, which writes would miss.
    const uint8_t* data =
        page->is_contiguous() ? static_cast<const uint8_t*>(call.read("a page", *page)) : nullptr;
    if (!page->is_contiguous() || tokens % kTokenUnit != 0 || reinterpret_cast<uintptr_t>(data) % 16 != 0)
      call.fail("a page must be contiguous, aligned to 16 bytes, and have a multiple of 16 tokens");
    for (const Side side : {kKeys, kValues}) {
      const auto part = [&](int index) { return data ? data + starts[side][index] * tokens : nullptr; };
      Quantized head{{part(0), part(1)}, one_token[side]};
      head.layout.rows = head.layout.row_blocks = tokens;
      if (format.has_zero_point) head.zero_point = reinterpret_cast<const int8_t*>(part(2));
      pages_[side].push_back({tokens, true, {}, head, {0, 0, 1}, tokens * token_bytes});
    }
    room += tokens;
  }
}

void CachePages::check_tokens(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || first > room || count > room - first)
    call_.fail(count, " tokens from ", first, " on are asked for, but the pages hold ", room);
}

Cast CachePages::temporary_matrix(Side side, int64_t count) const {
  Cast cast{layout_of(format_, batch * heads * count, pages_[side][0].quantized.layout.cols)};
  allocate_temporary_parts(call_, cast);
  return cast;
}

void CachePages::copy(Side side, const Cast& matrix, int64_t first, int64_t count, bool to_pages) const {
  const std::array<int64_t, 3> sizes = part_bytes(matrix.layout);
  for_each_run(pages_[side].data(), first, count, count, [&](const KeyRun& run) {
    const Page& page = pages_[side][run.page];
    for (int part = 0; part < 3 && sizes[part] > 0; ++part) {
      uint8_t* const paged = part_pointers(page.quantized)[part] + run.token * sizes[part];
      uint8_t* const joined = part_pointers(matrix.out)[part] + run.key * sizes[part];
      const int64_t rows = batch * heads, bytes = run.count * sizes[part], step = count * sizes[part];
      call_.launch(to_pages ? CopyRows{rows, bytes, joined, step, paged, page.head_bytes}
                            : CopyRows{rows, bytes, paged, page.head_bytes, joined, step});
    }
  });
}

void CachePages::write(Side side, Dense x, int64_t first, int64_t count) const {
  if (batch * heads * count == 0) return;
  const Call::Scope scope(call_);
  Cast cast = temporary_matrix(side, count);
  cast.x = x;
  call_.launch(cast);
  copy(side, cast, first, count, true);
}

void CachePages::read(Side side, void* out, DType dtype, int64_t first, int64_t count) const {
  if (batch * heads * count == 0) return;
  const Cast matrix = temporary_matrix(side, count);
  copy(side, matrix, first, count, false);
  call_.launch(Dequantize{quantized(matrix.out, matrix.layout), out, dtype});
}

void CachePages::attach(Attention& p, int64_t first, int64_t count) const {
  p.k = pages_[kKeys].data(), p.v = pages_[kValues].data(),
  p.pages = static_cast<int64_t>(pages_[kKeys].size());
  p.kv_heads = heads, p.value_dim = p.v->quantized.layout.cols, p.start = first, p.keys = count;
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string tokens = "Tensor[] pages, str format, int dim, int value_dim, int first, int count, ";
  define(library, {"cache_write"}, "(Tensor k, Tensor v, Tensor(a!)[] pages, str format, int first) -> ()");
  define(library, {"cache_read"}, "(" + tokens + "bool values, ScalarType? dtype) -> Tensor");
  define(library, {"cache_attention"},
         "(Tensor q, " + tokens + "Tensor? mask, bool causal, float scale) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
