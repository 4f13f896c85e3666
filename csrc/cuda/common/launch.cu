// Device properties, and CUDA's errors as exceptions.
#include "cuda/common/launch.cuh"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace qk::cuda {
namespace {

// Never launched. The driver picks its code as it does for every other kernel, and says which it picked.
__global__ void probe() {}

std::string describe(const Device& device) {
  const std::string name = "cuda:" + std::to_string(device.index);
  cudaDeviceProp properties;
  if (cudaGetDeviceProperties(&properties, device.index) != cudaSuccess) return name;
  return name + " (" + properties.name + ", compute capability " + std::to_string(properties.major) + "." +
         std::to_string(properties.minor) + ")";
}

std::string built_archs() {
  std::string list;
  for (const int arch : {__CUDA_ARCH_LIST__}) {
    list += (list.empty() ? "sm_" : ", sm_") + std::to_string(arch / 10);
  }
  return list;
}

std::string advice(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return ". This build has code for " + built_archs() +
             "; for another card of compute capability 8.0 or more, rebuild with it in TORCH_CUDA_ARCH_LIST";
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". This build uses CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
             std::to_string(CUDART_VERSION % 1000 / 10) +
             "; update the NVIDIA driver, or rebuild with an older CUDA toolkit";
    default:
      return "";
  }
}

DeviceInfo query(const Device& device) {
  const BesideCaptures relaxed;  // The first call may be inside a capture, and this loads code.
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device.index), "reading the device's properties", device);
    return value;
  };
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe), "loading the kernels", device);
  return {attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor),
          code.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

}  // namespace

void check(cudaError_t status, const char* what, const Device& device) {
  if (status == cudaSuccess) return;
  const std::string where = describe(device);
  cudaGetLastError();  // Or a later, innocent launch that asks for the last error would get this one.
  throw std::runtime_error(std::string("qkernels: ") + what + " failed on " + where + ": " +
                           cudaGetErrorString(status) + advice(status));
}

const DeviceInfo& info_of(const Device& device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::lock_guard<std::mutex> lock(mutex);
  auto found = known.find(device.index);
  if (found == known.end()) found = known.emplace(device.index, query(device)).first;
  return found->second;
}

cudaLaunchConfig_t launch_config(const char* name, const LaunchShape& shape, const Device& device) {
  if (shape.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, name, device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks), static_cast<unsigned>(shape.blocks_y));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream);
  return config;
}

void zero(void* data, size_t bytes, const Device& device) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(device.stream)), "zeroing memory", device);
}

}  // namespace qk::cuda
