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
  const char* const kernels[] = {"gemv", "gemm", "cutlass", "grouped"};
  const char* const maths[] = {"int8",   "e4m3", "e5m2", "e4m3_blocks", "decode",
                               "bfloat", "int4", "half", "block_scaled"};
  const char* const packs[] = {"none", "copy", "bfloat", "bfloat_pair", "half"};
  r.reply("kernel", kernels[static_cast<int>(plan.kernel)]);
  r.reply("math", maths[static_cast<int>(plan.math)]);
  r.reply("x", packs[static_cast<int>(plan.x)]);
  r.reply("w", packs[static_cast<int>(plan.w)]);
  if (plan.kernel == cuda::Kernel::cutlass) return r.reply("cutlass", name_of(plan.cutlass));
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

// A card has no CUTLASS kernels unless `cutlass` is given. With "checked" they are admitted as csrc/ops does
// it, and with "trusted" all at once.
template <class Work>
void solve(Request& r, const Work& work, const Product& p, int64_t groups) {
  plant_in_stand_in(r.has("planted") ? r.text("planted") : "");
  if (r.has("cutlass") && r.text("cutlass") == "checked") {
    Host host;
    r.device() = admit(work, r.device(), host);
    r.reply("warnings", host.warnings.size());
    if (!host.warnings.empty()) r.reply("warning", host.warnings.front());
    r.reply("allocations", host.kept.size());
    r.reply("checked", cuda::checked_kernels());
    r.reply("device", r.device().index);
  } else if (r.has("cutlass")) {
    r.device().admitted = cuda::cutlass_kernels(r.integer("gpu.capability"));
  }
  describe(r, plan_product(p, groups, target_of(r.device())), p.n);
  // Planning reads no memory, so then the tensors may be stand-ins of any size.
  if (!r.has("plan_only")) r.solve(work);
}

const Problem product("product", [](Request& r) {
  const Product p = product_of(r);
  solve(r, p, p, 0);
});

const Problem grouped("grouped", [](Request& r) {
  const GroupedProduct p = grouped_of(r);
  solve(r, p, p.all, p.groups);
});

}  // namespace
}  // namespace qk::emulator
