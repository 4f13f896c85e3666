// Keeps the libraries' kernels, which cannot be emulated, from a user's data until they have passed a trial
// on that user's card. One that fails is switched off there, and our own kernels take its work.
#include <map>
#include <mutex>
#include <utility>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/trial.h"

namespace qk::cuda {
namespace {

struct Built {
  LibrarySet kernels = 0;
  CutlassEntry::Run run[kLibraryKernels] = {};
};

// CUTLASS's kernels, by compute capability. It is complete once the module is loaded.
std::map<int, Built>& built() {
  static std::map<int, Built> all;
  return all;
}

// By device and kernel: why it is off, or nothing if it passed.
std::map<std::pair<int, Library>, std::optional<std::string>> verdicts;
std::mutex verdicts_mutex;
// Held for a whole trial, which waits for a stream. Kernels with a verdict do not wait for it.
std::mutex trial_mutex;

std::optional<bool> passed(Library kernel, const Device& device) {
  const std::lock_guard<std::mutex> lock(verdicts_mutex);
  const auto found = verdicts.find({device.index, kernel});
  return found == verdicts.end() ? std::nullopt : std::optional<bool>(!found->second);
}

bool is_capturing(const Device& device) {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(device.stream), &status) == cudaSuccess)
    return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();  // The default stream answers so while a stream that it waits for is captured.
  return true;
}

bool may_run(Library kernel, const Device& device, Host& host) {
  if (const auto known = passed(kernel, device)) return *known;
  if (is_capturing(device)) return false;
  std::unique_lock<std::mutex> one_at_a_time(trial_mutex);
  if (const auto known = passed(kernel, device)) return *known;
  const std::optional<std::string> fault = try_kernel(kernel, device, host);
  {
    const std::lock_guard<std::mutex> lock(verdicts_mutex);
    verdicts[{device.index, kernel}] = fault;
  }
  one_at_a_time.unlock();  // A warning may run Python.
  if (fault) {
    host.warn(std::string("qkernels: the kernel ") + name_of(kernel) +
              " failed its check on cuda:" + std::to_string(device.index) + " (" + *fault +
              "). It is switched off, and a slower kernel takes its work. qk.info() lists such kernels.");
  }
  return !fault;
}

Device admit_for(const Product& problem, int64_t groups, Device device, Host& host) {
  Target target = target_of(device);
  target.library = library_kernels(device);
  device.admitted = 0;
  while (target.library != 0) {
    const Plan plan = plan_product(problem, groups, target);
    if (!uses_library(plan)) break;
    if (may_run(plan.library, device, host)) {
      device.admitted = set_of(plan.library);
      break;
    }
    target.library &= ~set_of(plan.library);
  }
  return device;
}

}  // namespace

CutlassEntry::CutlassEntry(int capability, Library kernel, Run run) {
  Built& own = built()[capability];
  own.kernels |= set_of(kernel);
  own.run[static_cast<int>(kernel)] = run;
}

LibrarySet library_kernels(const Device& device) {
  const auto found = built().find(info_of(device).capability);
  return (found == built().end() ? 0 : found->second.kernels) | (device.find != nullptr ? kCublasKernels : 0);
}

void run_cutlass(const Operands& op, const Device& device) {
  built().at(info_of(device).capability).run[static_cast<int>(op.plan.library)](op, device);
}

Device admit(const Product& problem, const Device& device, Host& host) {
  return admit_for(problem, 0, device, host);
}

Device admit(const GroupedProduct& problem, const Device& device, Host& host) {
  return problem.groups == 0 ? device : admit_for(problem.all, problem.groups, device, host);
}

std::string checked_kernels() {
  const std::lock_guard<std::mutex> lock(verdicts_mutex);
  std::string lines;
  for (const auto& [key, fault] : verdicts) {
    lines += std::to_string(key.first) + "\t" + name_of(key.second) + "\t" +
             (fault ? "switched off: " + *fault : "passed") + "\n";
  }
  return lines;
}

}  // namespace qk::cuda
