// The problems of problems/product.h, and the plan that they follow.
#include <cstdlib>
#include <memory>
#include <vector>

#include "cuda/gemm/trial.h"
#include "problems/parse.h"
#include "problems/stand_in.h"
#include "runtime/machine.h"

namespace qk::emulator {
namespace {

void describe(Request& r, const cuda::Plan& plan, int64_t n) {
  const char* const kernels[] = {"gemv", "gemm", "cutlass", "cublas", "grouped"};
  const char* const maths[] = {"int8",   "e4m3", "e5m2", "e4m3_blocks", "decode",
                               "bfloat", "int4", "half", "block_scaled"};
  const char* const packs[] = {"none", "copy", "bfloat", "bfloat_pair", "half", "dequantized"};
  r.reply("kernel", kernels[static_cast<int>(plan.kernel)]);
  r.reply("math", maths[static_cast<int>(plan.math)]);
  r.reply("x", packs[static_cast<int>(plan.x)]);
  r.reply("w", packs[static_cast<int>(plan.w)]);
  r.reply("leaves_sums", plan.leaves_sums);
  if (uses_library(plan)) return r.reply("library", name_of(plan.library));
  if (plan.kernel == cuda::Kernel::grouped) return;
  r.reply("rows", plan.tile.x_rows);
  r.reply("x_tiles", plan.x_tiles);
  r.reply("splits", plan.splits);
  r.reply("blocks", plan.x_tiles * ceil_div(n, plan.tile.w_rows) * plan.splits);
}

struct Host final : cuda::Host {
  std::vector<std::unique_ptr<void, decltype(&free)>> kept;
  std::vector<std::string> warnings;

  Host() { allow_waiting(true); }
  ~Host() { allow_waiting(false); }

  void* allocate(int64_t bytes) override {
    void* memory;
    if (posix_memalign(&memory, 64, bytes) != 0) fault("out of memory");
    poison(memory, bytes);
    return kept.emplace_back(memory, free).get();
  }

  void warn(const std::string& message) override { warnings.push_back(message); }
};

// A card has no library's kernels unless `library` is given. With "checked" they are admitted as csrc/ops
// does it, and with "trusted" all at once.
template <class Work>
void solve(Request& r, const Work& work, const Product& p, int64_t groups) {
  planted = r.has("planted") ? r.text("planted") : "";
  if (r.has("library")) r.device().find = find_cublas_stand_in;
  if (r.has("library") && r.text("library") == "checked") {
    Host host;
    r.device() = admit(work, r.device(), host);
    r.reply("warnings", host.warnings.size());
    if (!host.warnings.empty()) r.reply("warning", host.warnings.front());
    r.reply("allocations", host.kept.size());
    r.reply("checked", cuda::checked_kernels());
    r.reply("device", r.device().index);
  } else if (r.has("library")) {
    r.device().admitted = library_kernels(r.device());
  }
  describe(r, plan_product(p, groups, target_of(r.device())), p.n);
  // Planning reads no memory, so then the tensors may be stand-ins of any size.
  if (!r.has("plan_only")) r.solve(work);
}

const Problem product("product", [](Request& r) {
  Product p = product_of(r);
  // An input must come back unchanged.
  p.is_swizzled = r.has("swizzled");
  if (p.is_swizzled) p.swizzled = const_cast<uint8_t*>(r.input<uint8_t>("swizzled"));
  if (r.has("to_swizzle")) p.swizzled = static_cast<uint8_t*>(r.output("to_swizzle"));
  solve(r, p, p, 0);
  r.reply("swizzled_bytes", swizzled_bytes(p, r.device()));
});

const Problem grouped("grouped", [](Request& r) {
  const GroupedProduct p = grouped_of(r);
  solve(r, p, p.all, p.groups);
});

}  // namespace
}  // namespace qk::emulator
