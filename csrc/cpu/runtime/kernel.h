// Makes a plan into the Kernel of the instruction set that is being compiled.
#pragma once

#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

// A kernel is a `plan(problem, device, arena)` overload whose result has `run()`. Planning takes buffers from
// the arena but does not touch them, so the same code also measures the scratch.
template <class Problem>
int64_t measure(const Problem& problem, const Device& device) {
  Arena arena(nullptr);
  plan(problem, device, arena);
  return arena.used();
}

template <class Problem>
void execute(const Problem& problem, const Device& device, void* scratch) {
  const StandardFloats standard;
  Arena arena(scratch);
  plan(problem, device, arena).run();
}

}  // namespace
}  // namespace qk::cpu

// Use it in qk::cpu. The result is constant data: code that ran on loading would use instructions that the
// processor may lack.
#define QK_REGISTER_KERNEL(Problem)                       \
  template <>                                             \
  const Kernel<Problem> Compiled<kIsa, Problem>::kernel { \
    measure<Problem>, execute<Problem>                    \
  }
