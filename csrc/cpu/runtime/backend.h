// The CPU backend as csrc/ops sees it. Each problem runs on the instruction set chosen at run time.
#pragma once

#include <string>

#include "problems/cast.h"
#include "problems/product.h"

namespace qk::cpu {

// From slowest to fastest.
enum class Isa { scalar, neon, avx2, avx512 };

// The instruction set in use. It is read once a call, so that switching cannot come between sizing the
// scratch and using it.
Isa active_isa();

struct Device {
  using Work = void (*)(int64_t first_worker, int64_t end_worker, void* context);

  int64_t threads;
  // Covers workers [0, count) with calls to `work`, on up to `threads` threads, and waits for them.
  void (*parallel)(int64_t count, Work work, void* context);
  Isa isa;
};

template <class Problem>
struct Kernel {
  int64_t (*scratch_bytes)(const Problem&, const Device&);
  void (*run)(const Problem&, const Device&, void* scratch);
};

// QK_REGISTER_KERNEL defines these, in the files of a `targets` folder.
template <Isa kTarget, class Problem>
struct Compiled {
  static const Kernel<Problem> kernel;
};

template <class Problem>
const Kernel<Problem>& kernel_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return Compiled<Isa::avx512, Problem>::kernel;
  if (isa == Isa::avx2) return Compiled<Isa::avx2, Problem>::kernel;
#elif defined(__aarch64__)
  if (isa == Isa::neon) return Compiled<Isa::neon, Problem>::kernel;
#endif
  return Compiled<Isa::scalar, Problem>::kernel;
}

template <class Problem>
int64_t scratch_bytes(const Problem& problem, const Device& device) {
  return kernel_for<Problem>(device.isa).scratch_bytes(problem, device);
}

template <class Problem>
void run(const Problem& problem, const Device& device, void* scratch) {
  kernel_for<Problem>(device.isa).run(problem, device, scratch);
}

// The name of the instruction set in use: the best that the processor has, capped by QKERNELS_CPU_ISA. Throws
// std::invalid_argument if that names none.
const char* isa();
// Those that this processor can run, from slowest to fastest, separated by commas.
std::string supported_isas();
// Throws std::invalid_argument unless `name` is one of those.
void set_isa(const std::string& name);

// Whether the processor has a dot product of bf16 pairs that is worth using.
bool has_bfloat_dot();
// Whether a core reads memory faster as one stream than as many, if each has a stream of scales beside it or
// not.
bool prefers_one_stream(bool with_scales);
// Whether that many bytes, read over and over, are better kept out of the last-level cache.
bool should_bypass_cache(int64_t bytes, int64_t threads);

}  // namespace qk::cpu
