// Large int8 and FP8 products on Hopper, by TMA and wgmma. The kernels are in gemm_cutlass.cuh.
//
// CUTLASS's own launcher reduces every error to "internal", so this file launches them itself.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include "cuda/gemm/gemm_cutlass.cuh"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "cuda/common/launch.cuh"

// CUTLASS calls this for each TMA descriptor. Left to itself, it looks the driver's function up in a way that
// drivers older than a CUDA 12 toolkit refuse, and after any failure only prints and goes on to the launch.
extern "C" __attribute__((visibility("hidden"))) CUresult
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

namespace qk::cuda {
namespace {

constexpr char kName[] = "the CUTLASS product";

template <class Kernel>
__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, Kernel::MinBlocksPerMultiprocessor)
    cutlass_kernel(const __grid_constant__ typename Kernel::Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Kernel()(params, shared_memory<char>());
#else
  __trap();  // CUTLASS would print a line and leave the output unwritten.
#endif
}

template <class In, class Out>
void launch_gemm(const Operands& op, const Device& device) {
  using Gemm = hopper::Gemm<In, Out>;
  using Kernel = typename Gemm::Kernel;
  const auto arguments = Gemm::arguments(op, device.index, info_of(device).multiprocessors);
  if (!Kernel::can_implement(arguments)) check(cudaErrorInvalidValue, kName, device);
  // The driver builds TMA descriptors, and needs a context on this thread, which may not have launched yet.
  check(cudaSetDevice(device.index), kName, device);
  const auto params = Kernel::to_underlying_arguments(arguments, nullptr);  // There is no workspace.

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {cute::size<0>(typename Gemm::Cluster{}), cute::size<1>(typename Gemm::Cluster{}),
                            1};
  cudaLaunchConfig_t config{};
  config.gridDim = Kernel::get_grid_shape(params);
  config.blockDim = Kernel::get_block_shape();
  config.dynamicSmemBytes = Kernel::SharedStorageSize;
  config.stream = static_cast<cudaStream_t>(device.stream);
  config.attrs = &cluster;
  config.numAttrs = 1;
  const auto kernel = cutlass_kernel<Kernel>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize),
        kName, device);
  void* addresses[] = {const_cast<typename Kernel::Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), addresses), kName, device);
}

template <class In>
void launch_for_output(const Operands& op, const Device& device) {
  if (op.problem.out_dtype == DType::bfloat16) return launch_gemm<In, cutlass::bfloat16_t>(op, device);
  if (op.problem.out_dtype == DType::float16) return launch_gemm<In, cutlass::half_t>(op, device);
  launch_gemm<In, float>(op, device);
}

}  // namespace

void run_cutlass(const Operands& op, const Device& device) {
  if (op.plan.math == Math::int8) return launch_for_output<int8_t>(op, device);
  launch_for_output<cutlass::float_e4m3_t>(op, device);
}

}  // namespace qk::cuda
