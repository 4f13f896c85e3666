// The CPU backend as csrc/ops sees it. Each problem runs on the instruction set chosen at run time.
#pragma once

#include <string>

#include "formats/modelopt.h"
#include "formats/problems.h"
#include "formats/trtllm.h"

namespace qk::cpu {

template <class Problem>
struct Kernel;

template <class... Problems>
struct KernelTable : Kernel<Problems>... {};

// To add a kernel, list its problem here and include its header in kernels.h.
using Kernels = KernelTable<Cast, Dequantize, Product, FusedCast, modelopt::FakeCast, modelopt::Pack,
                            modelopt::Unpack, modelopt::BlockCast, trtllm::TensorCast, trtllm::RowCast>;

// The table for the instruction set in use. It is read once a call, so that switching cannot come between
// sizing the scratch and using it.
const Kernels& active_kernels();

struct Device {
  using Work = void (*)(int64_t first_worker, int64_t end_worker, void* context);

  int64_t threads;
  // Covers workers [0, count) with calls to `work`, on up to `threads` threads, and waits for them.
  void (*parallel)(int64_t count, Work work, void* context);
  const Kernels* kernels;
};

template <class Problem>
struct Kernel {
  int64_t (*scratch_bytes)(const Problem&, const Device&);
  void (*run)(const Problem&, const Device&, void* scratch);
};

template <class Problem>
int64_t scratch_bytes(const Problem& problem, const Device& device) {
  return device.kernels->Kernel<Problem>::scratch_bytes(problem, device);
}

template <class Problem>
void run(const Problem& problem, const Device& device, void* scratch) {
  device.kernels->Kernel<Problem>::run(problem, device, scratch);
}

// The instruction set in use: the best that the processor has, capped by QKERNELS_CPU_ISA. Throws
// std::invalid_argument if that names none.
const char* isa();
// Those that this processor can run, from slowest to fastest, separated by commas.
std::string supported_isas();
// Throws std::invalid_argument unless `name` is one of those.
void set_isa(const std::string& name);

// Whether a core reads memory faster as one stream than as many.
bool prefers_one_stream();

}  // namespace qk::cpu
