// The one way to start a kernel, and to reach its shared memory. tests/emulator runs this file unchanged, by
// supplying its own <cuda_runtime.h>.
#pragma once

#include <cuda_runtime.h>

#include "cuda/common/device.h"

namespace qk::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xFFFFFFFFu;

// Throws std::runtime_error, naming `what` and the device, unless `status` is success.
void check(cudaError_t status, const char* what, const Device& device);

// While any thread captures a graph, CUDA by default refuses others the calls that might touch its stream,
// and spoils the capture. This thread may make them while one of these lives.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int blocks_y = 1;
};

// Throws if the grid is larger than CUDA allows.
cudaLaunchConfig_t launch_config(const char* name, const LaunchShape& shape, const Device& device);

template <class... Params, class... Args>
void launch(const char* name, void (*kernel)(Params...), const LaunchShape& shape, const Device& device,
            const Args&... args) {
  constexpr size_t kSharedWithoutAsking = 48 * 1024;
  const cudaLaunchConfig_t config = launch_config(name, shape, device);
  if (shape.shared_bytes > kSharedWithoutAsking) {
    // The limit belongs to the kernel, not the launch. Asking for all of it keeps host threads from racing.
    const int limit = info_of(device).max_shared_bytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), name, device);
  }
  check(cudaLaunchKernelEx(&config, kernel, args...), name, device);
}

// Enqueues a fill with zero bytes.
void zero(void* data, size_t bytes, const Device& device);

// The block's `shared_bytes`. Kernels declare no `__shared__` variables of their own, so that the emulator
// can poison and bound all of it.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char block_shared_memory[];
  return reinterpret_cast<T*>(block_shared_memory);
}

// For launch bounds, which must be constants. It is 0 in host code and in the emulator.
#ifdef __CUDA_ARCH__
constexpr int kCompiledArch = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledArch = 0;
#endif

// DeviceInfo::arch for device code: a constant on a GPU, and the chosen one in the emulator.
__device__ __forceinline__ int compiled_arch() {
#ifdef QK_EMULATED
  return emulator::arch();
#else
  return kCompiledArch;
#endif
}

}  // namespace qk::cuda
