// The problems of problems/product.h, and the plan that a Product follows.
#include "cuda/gemm/kernels.h"

#include "problems/parse.h"

namespace qk::emulator {
namespace {

void describe(Request& r, const cuda::Plan& plan) {
  const char* const kernels[] = {"gemv", "gemm", "cutlass"};
  const char* const maths[] = {"int8", "e4m3", "e5m2", "e4m3_blocks", "decode", "bfloat"};
  const char* const packs[] = {"none", "copy", "bfloat", "bfloat_pair"};
  r.reply("kernel", kernels[static_cast<int>(plan.kernel)]);
  r.reply("math", maths[static_cast<int>(plan.math)]);
  r.reply("x", packs[static_cast<int>(plan.x)]);
  r.reply("w", packs[static_cast<int>(plan.w)]);
  r.reply("large", plan.large);
}

const Problem product("product", [](Request& r) {
  const Product p = product_of(r);
  describe(r, plan_product(p, target_of(r.device())));
  r.solve(p);
});

const Problem grouped("grouped", [](Request& r) { r.solve(grouped_of(r)); });

// Planning reads no memory, so the tensors may be stand-ins of any size.
const Problem plan("plan", [](Request& r) {
  cuda::Target target = target_of(r.device());
  target.cutlass = r.integer("cutlass");
  describe(r, plan_product(product_of(r), target));
});

}  // namespace
}  // namespace qk::emulator
