// Launches a CUTLASS kernel. CUTLASS's own launcher reduces every error to "internal".
//
// Include this first, and only in a file that is compiled for one architecture.
#pragma once

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "cuda/common/launch.cuh"
#include "cuda/cutlass/grouped.cuh"

// CUTLASS calls this for each TMA descriptor. Left to itself, it looks the driver's function up in a way that
// drivers older than a CUDA 12 toolkit refuse, and after any failure only prints and goes on to the launch.
extern "C" __attribute__((weak, visibility("hidden"))) CUresult
cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const auto encode = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* function = driver != nullptr ? dlsym(driver, "cuTensorMapEncodeTiled") : nullptr;
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) {
    throw std::runtime_error(
        "qkernels: libcuda.so.1 has no cuTensorMapEncodeTiled; update the NVIDIA driver");
  }
  const CUresult result =
      encode(map, type, rank, data, sizes, strides, box, steps, interleave, swizzle, promotion, fill);
  if (result == CUDA_SUCCESS) return result;
  throw std::runtime_error("qkernels: cuTensorMapEncodeTiled failed with CUDA driver error " +
                           std::to_string(result));
}

namespace qk::cuda::cutlass_gemm {

constexpr char kName[] = "the CUTLASS product";

template <class D, class Kernel = typename Gemm<D>::Kernel>
__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, Kernel::MinBlocksPerMultiprocessor)
    cutlass_kernel(const __grid_constant__ typename Kernel::Params params) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
  Kernel()(params, shared_memory<char>());
#elif defined(__CUDA_ARCH__)
#error "CUTLASS's kernels need an architecture with the suffix a"
#endif
}

template <class D>
__global__ void fill_groups_kernel(const __grid_constant__ Operands op, const GroupArrays<Gemm<D>> arrays) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < op.plan.x_tiles) arrays.fill(op, index);
}

template <class D>
void launch_kernel(const typename Gemm<D>::Kernel::Arguments& arguments, void* workspace,
                   size_t workspace_bytes, const Device& device) {
  using Kernel = typename Gemm<D>::Kernel;
  if (!Kernel::can_implement(arguments) || Kernel::get_workspace_size(arguments) > workspace_bytes)
    check(cudaErrorInvalidValue, kName, device);
  // The driver builds TMA descriptors, and needs a context on this thread, which may not have launched yet.
  check(cudaSetDevice(device.index), kName, device);
  const auto params = Kernel::to_underlying_arguments(arguments, workspace);

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {cute::size<0>(typename D::Cluster{}), cute::size<1>(typename D::Cluster{}), 1};
  cudaLaunchConfig_t config{};
  config.gridDim = Kernel::get_grid_shape(params);
  config.blockDim = Kernel::get_block_shape();
  config.dynamicSmemBytes = Kernel::SharedStorageSize;
  config.stream = static_cast<cudaStream_t>(device.stream);
  config.attrs = &cluster;
  config.numAttrs = cute::size(typename D::Cluster{}) > 1;
  const auto kernel = cutlass_kernel<D>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize),
        kName, device);
  void* addresses[] = {const_cast<typename Kernel::Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), addresses), kName, device);
}

template <class D>
void run(const Operands& op, const Device& device) {
  if constexpr (D::kGrouped) {
    const int64_t groups = op.plan.x_tiles;
    const GroupArrays<Gemm<D>> arrays(op.workspace, groups);
    launch(kName, fill_groups_kernel<D>, {ceil_div(groups, 128), 128}, device, op, arrays);
    launch_kernel<D>(arrays.arguments(op, device.index), op.workspace + groups * kWorkspaceGroupBytes,
                     op.multiprocessors * kWorkspaceMultiprocessorBytes, device);
  } else {
    launch_kernel<D>(arguments<Gemm<D>>(op, device.index), nullptr, 0, device);
  }
}

template <class D>
CutlassEntry entry(Library kernel) {
  return {D::Arch::kMinComputeCapability, kernel, run<D>};
}

}  // namespace qk::cuda::cutlass_gemm
