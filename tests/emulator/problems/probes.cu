// Small kernels, right and wrong, with which test_emulator.py tests the emulator itself.
#include "cuda/common/activation.cuh"
#include "cuda/common/dense.cuh"
#include "cuda/common/launch.cuh"
#include "request.h"

namespace qk::cuda {
namespace {

enum Mistake { kNone, kNoBarrier, kLoneBarrier, kLoneShuffle, kMisaligned, kWritesInput };

// Reverses each block's values through shared memory, then swaps neighbours with a shuffle.
__global__ void reverse(const float* x, float* out, int mistake) {
  float* staged = shared_memory<float>();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  staged[threadIdx.x] = mistake == kMisaligned ? reinterpret_cast<const float4*>(x + 1)->x : x[index];
  if (mistake == kWritesInput) const_cast<float*>(x)[index] = -1.0f;
  if (mistake != kNoBarrier && (mistake != kLoneBarrier || threadIdx.x < kWarpSize)) __syncthreads();
  if (mistake == kLoneShuffle && threadIdx.x == 5) return;
  out[index] = __shfl_xor_sync(kFullWarp, staged[blockDim.x - 1 - threadIdx.x], 1);
}

__global__ void read_unwritten(const float* scratch, float* out) {
  out[threadIdx.x] = threadIdx.x % 2 == 0 ? shared_memory<float>()[threadIdx.x] : scratch[threadIdx.x];
  shared_memory<float>()[threadIdx.x] = 0.0f;
}

__global__ void activate_each(Dense x, Activation activation, void* out) {
  store_float(out, x.dtype, threadIdx.x, activate(load_float(x, threadIdx.x), activation));
}

const emulator::Problem reverse_problem("reverse", [](emulator::Request& r) {
  const LaunchShape shape{r.integer("blocks"), static_cast<int>(r.integer("threads")),
                          static_cast<size_t>(r.integer("shared_bytes"))};
  const Device device{r.device().index, r.has("default_stream") ? nullptr : r.device().stream};
  launch("reverse", reverse, shape, device, r.input<float>("x"), r.output<float>("out"),
         static_cast<int>(r.integer("mistake")));
});

const emulator::Problem unwritten_problem("read_unwritten", [](emulator::Request& r) {
  const auto* scratch = static_cast<const float*>(r.scratch(128));
  launch("read_unwritten", read_unwritten, {2, 32, 128}, r.device(), scratch, r.output<float>("out"));
});

const emulator::Problem activate_problem("activate", [](emulator::Request& r) {
  launch("activate", activate_each, {1, 256}, r.device(), r.dense("x"), r.activation("activation"),
         r.output("out"));
});

const emulator::Problem info_problem("info", [](emulator::Request& r) {
  const DeviceInfo& info = info_of(r.device());
  r.reply("capability", info.capability);
  r.reply("arch", info.arch);
  r.reply("multiprocessors", info.multiprocessors);
  r.reply("max_shared_bytes", info.max_shared_bytes);
});

}  // namespace
}  // namespace qk::cuda
