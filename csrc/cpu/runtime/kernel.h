// Makes a plan into a Kernel of the instruction set that is being compiled.
#pragma once

#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

// A plan is a class made from `(problem, device, arena)`, with a `run()`. Making one takes buffers from the
// arena but does not touch them, so the same code also measures the scratch.
template <class Problem, class Plan>
int64_t measure(const Problem& problem, const Device& device) {
  Arena arena(nullptr);
  [[maybe_unused]] const Plan plan(problem, device, arena);
  return arena.used();
}

template <class Problem, class Plan>
void execute(const Problem& problem, const Device& device, void* scratch) {
  const StandardFloats standard;
  Arena arena(scratch);
  Plan(problem, device, arena).run();
}

template <class Problem, class Plan>
constexpr Kernel<Problem> kPlanned{measure<Problem, Plan>, execute<Problem, Plan>};

// A kernel that hands each problem to the one that `choose` picks for it.
template <class Problem, const Kernel<Problem>& choose(const Problem&)>
struct Chosen {
  static int64_t scratch_bytes(const Problem& p, const Device& device) {
    return choose(p).scratch_bytes(p, device);
  }
  static void run(const Problem& p, const Device& device, void* scratch) {
    choose(p).run(p, device, scratch);
  }
};

template <class Problem, const Kernel<Problem>& choose(const Problem&)>
constexpr Kernel<Problem> kChosen{Chosen<Problem, choose>::scratch_bytes, Chosen<Problem, choose>::run};

}  // namespace
}  // namespace qk::cpu

// Use these in qk::cpu. A kernel must be a constant: code that ran on loading would use instructions that the
// processor may lack.
#define QK_REGISTER_KERNEL(Problem, ...) \
  template <>                            \
  const Kernel<Problem> Compiled<kIsa, Problem>::kernel = __VA_ARGS__

#define QK_REGISTER_PLAN(Problem, ...) QK_REGISTER_KERNEL(Problem, kPlanned<Problem, __VA_ARGS__>)
