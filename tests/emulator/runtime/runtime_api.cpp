// The part of CUDA's runtime that launchers may call. One that allocated or waited could not be captured in a
// graph. So allocation does not link, and waiting is a fault, except in the check of a kernel's first use.
#include <map>
#include <utility>
#include <vector>

#include "runtime/machine.h"

namespace qk::emulator {
namespace {

std::vector<Gpu> gpus;
int current;
int launches;
char the_stream;
bool capturing, may_wait;
cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::map<std::pair<int, const void*>, size_t> raised_shared_limits;

// The CUDA C++ Programming Guide's table of compute capabilities.
int max_shared_bytes(const Gpu& gpu) {
  const bool data_centre = gpu.capability == 90 || gpu.capability == 100;
  return (data_centre ? 227 : gpu.capability == 80 ? 163 : 99) * 1024;
}

void check_stream(cudaStream_t stream) {
  if (static_cast<void*>(stream) != &the_stream)
    fault("work was enqueued on another stream than the caller's");
}

void check_waiting(cudaStream_t stream) {
  check_stream(stream);
  if (!may_wait || capturing) fault("the host waits for the stream, which a graph cannot capture");
  if (capture_mode != cudaStreamCaptureModeRelaxed) fault("waiting would spoil another thread's capture");
}

}  // namespace

void allow_waiting(bool allowed) { may_wait = allowed; }

// Makes the request's GPU the current device. Its stream is the only one that accepts work.
Device use_device(const Request& request) {
  const auto number = [&](const char* name) { return static_cast<int>(request.integer(name)); };
  const Gpu gpu{number("gpu.capability"), number("gpu.arch"), number("gpu.multiprocessors"),
                number("gpu.serial")};
  capturing = number("gpu.capturing");
  set_schedule(number("gpu.seed"), number("gpu.last_blocks"));
  // The backend caches properties by index, so each kind of card gets its own.
  const int count = static_cast<int>(gpus.size());
  for (current = 0; current < count && memcmp(&gpus[current], &gpu, sizeof(gpu)) != 0;) ++current;
  if (current == count) gpus.push_back(gpu);
  return {current, &the_stream};
}

int arch() { return gpus[current].arch; }

int take_launch_count() { return std::exchange(launches, 0); }

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  check_stream(config.stream);
  if (arch() == 0) return cudaErrorNoKernelImageForDevice;
  const dim3 grid = config.gridDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || config.blockDim.x == 0 ||
      config.blockDim.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const auto limit = raised_shared_limits.try_emplace({current, kernel}, 48 * 1024).first;
  if (config.dynamicSmemBytes > limit->second) return cudaErrorInvalidValue;
  ++launches;
  run_grid(config, thread);
  return cudaSuccess;
}

}  // namespace qk::emulator

using namespace qk::emulator;

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) fault("this attribute is not emulated");
  if (value > max_shared_bytes(gpus[current])) return cudaErrorInvalidValue;
  raised_shared_limits[{current, kernel}] = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  if (capturing && capture_mode != cudaStreamCaptureModeRelaxed) fault("loading code may spoil the capture");
  *attributes = {};
  attributes->ptxVersion = arch();
  return arch() == 0 ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Gpu& gpu = gpus.at(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = gpu.capability / 10;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = gpu.capability % 10;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = gpu.multiprocessors;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = max_shared_bytes(gpu);
      break;
    default:
      fault("this attribute is not emulated");
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Emulated GPU");
  properties->major = gpus.at(device).capability / 10;
  properties->minor = gpus.at(device).capability % 10;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  check_stream(stream);
  memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  check_waiting(stream);
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  check_waiting(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  check_stream(stream);
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice ? "no kernel image is available"
         : status == cudaErrorInvalidConfiguration ? "invalid launch configuration"
                                                   : "invalid argument";
}
