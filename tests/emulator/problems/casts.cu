// The problems of problems/cast.h, and the plans behind them.
#include "cuda/cast/cast_plan.h"
#include "problems/parse.h"

namespace qk::cuda {
namespace {

using emulator::Request;

template <class Enum>
const char* name_of(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<int>(value)];
}

template <class Plan>
void reply_plan(Request& r, const Plan& plan, std::initializer_list<const char*> kernels) {
  r.reply("kernel", name_of(plan.kernel, kernels));
  r.reply("scope", name_of(plan.scope, {"lanes", "team", "tensor"}));
  r.reply("threads", plan.threads);
  r.reply("blocks", plan.blocks);
  r.reply("check_after", plan.check_after);
  r.reply("scratch_bytes", plan.scratch_bytes);
}

// With `plan_only` no memory is read, so a small tensor can stand for one of any size.

const emulator::Problem cast_problem("cast", [](Request& r) {
  const Cast cast = cast_of(r);
  const CastPlan plan = plan_cast(cast, info_of(r.device()));
  reply_plan(r, plan, {"flat", "tiled", "general", "staged"});
  r.reply("team", plan.team);
  r.reply("maxima_before", plan.maxima_before);
  if (!r.has("plan_only")) r.solve(cast);
});

const emulator::Problem fused_problem("fused", [](Request& r) {
  const FusedCast fused = fused_of(r);
  reply_plan(r, plan_fused(fused, info_of(r.device())), {"one_pass", "staged", "general"});
  if (!r.has("plan_only")) r.solve(fused);
});

const emulator::Problem hadamard_problem("hadamard", [](Request& r) {
  const Hadamard problem = hadamard_of(r);
  r.reply("kernel", rotates_by_chunks(problem) ? "chunks" : "general");
  r.solve(problem);
});

template <class Problem>
void dequantize(Request& r, const Problem& problem) {
  r.reply("kernel",
          dequantizes_by_vectors(problem.q, problem.out, problem.out_dtype) ? "vectors" : "general");
  r.solve(problem);
}

const emulator::Problem dequantize_problem("dequantize", [](Request& r) { dequantize(r, dequantize_of(r)); });
const emulator::Problem embedding_problem("embedding", [](Request& r) { dequantize(r, embedding_of(r)); });

}  // namespace
}  // namespace qk::cuda
