// The problems of problems/attention.h, for either backend.
#include <vector>

#include "request.h"

namespace qk::emulator {
namespace {

Strides strides_of(const Request& r, const std::string& name) {
  return {r.integer(name + ".batch"), r.integer(name + ".head"), r.integer(name + ".token")};
}

Page page_of(Request& r, const std::string& name) {
  Page page{r.integer(name + ".tokens"), r.has(name + ".held.format"), r.dense(name + ".held")};
  if (page.is_quantized) page.quantized = r.quantized(name + ".held");
  page.strides = strides_of(r, name + ".strides");
  page.head_bytes = r.integer(name + ".head_bytes");
  return page;
}

const Problem attention("attention", [](Request& r) {
  Attention p{r.integer("batch"), r.integer("heads"),     r.integer("queries"), r.integer("keys"),
              r.integer("dim"),   r.integer("value_dim"), r.integer("kv_heads")};
  p.q = r.dense("q"), p.q_strides = strides_of(r, "q_strides");
  std::vector<Page> k, v;
  for (int64_t i = 0; i < r.integer("pages"); ++i) {
    k.push_back(page_of(r, "k." + std::to_string(i)));
    v.push_back(page_of(r, "v." + std::to_string(i)));
  }
  p.k = k.data(), p.v = v.data(), p.pages = r.integer("pages"), p.start = r.integer("start");
  if (r.has("mask")) {
    const bool is_bool = r.text("mask.dtype") == "bool";
    p.mask = {r.input("mask"), is_bool, is_bool ? DType{} : r.dtype("mask"), strides_of(r, "mask_strides")};
  }
  p.causal = r.integer("causal"), p.scale = r.real("scale"), p.out = r.output("out");
  r.solve(p);
});

const Problem copy_rows("copy_rows", [](Request& r) {
  r.solve(CopyRows{r.integer("rows"), r.integer("bytes"), r.input<uint8_t>("source"), r.integer("from_step"),
                   r.output<uint8_t>("out"), r.integer("to_step")});
});

}  // namespace
}  // namespace qk::emulator
