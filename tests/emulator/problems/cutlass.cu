// CUTLASS's kernels cannot be emulated, but everything before their launch runs on a host. This lets CUTLASS
// turn our arguments into its kernel's parameters, records the TMA descriptors that it asks the driver for,
// and then computes the product from nothing but those, with the real epilogue function.
#include <cuda_runtime.h>

#include "problems/parse.h"  // First, because CUTLASS's headers turn some warnings into errors.

// CUTLASS builds descriptors only if it takes the compiler for nvcc. These two must not be told so.
#include <cutlass/arch/wmma.h>
#include <cutlass/numeric_conversion.h>

namespace cutlass::arch {
int SmId();  // Named by kernels for other architectures, and declared only for nvcc.
}

#define __CUDACC_VER_MAJOR__ (CUDART_VERSION / 1000)
#define __CUDACC_VER_MINOR__ (CUDART_VERSION % 1000 / 10)
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include "cuda/cutlass/hopper.cuh"

namespace qk::emulator {
namespace {

// A row-major matrix, as TMA sees it.
struct TensorMap {
  uint8_t* data;
  uint64_t cols, rows, pitch;

  template <class T>
  T& at(uint64_t row, uint64_t col) const {
    if (row >= rows || col >= cols) fault("a tensor map is smaller than the problem");
    return reinterpret_cast<T*>(data + row * pitch)[col];
  }
};

template <class Tma>
TensorMap map_of(const Tma& tma) {
  TensorMap map;
  memcpy(&map, tma.get_tma_descriptor(), sizeof(map));
  return map;
}

using namespace cuda::cutlass_gemm;

template <class Description>
void multiply(Request& r, const cuda::Operands& op) {
  using Gemm = cuda::cutlass_gemm::Gemm<Description>;
  using Kernel = typename Gemm::Kernel;
  using In = typename Gemm::In;
  using Out = typename Gemm::Out;
  const auto arguments = cuda::cutlass_gemm::arguments<Gemm>(op, r.device().index);
  if (!Kernel::can_implement(arguments)) fault("CUTLASS refuses the arguments");
  const auto params = Kernel::to_underlying_arguments(arguments, nullptr);
  const dim3 grid = Kernel::get_grid_shape(params);
  if (grid.x % cute::size<0>(typename Gemm::Cluster{}) != 0) fault("the grid is not whole clusters");
  r.reply("workspace", Kernel::get_workspace_size(arguments));
  r.reply("blocks", grid.x * grid.y * grid.z);
  r.reply("tiles", params.scheduler.blocks_per_problem_);
  r.reply("band", 1 << params.scheduler.log_swizzle_size_);
  r.reply("stages", Gemm::Mainloop::DispatchPolicy::Stages);
  if constexpr (!Gemm::kInt8) r.reply("short_sum", params.mainloop.mma_promotion_interval * 32);
  if (r.has("arguments_only")) return;

  const TensorMap a = map_of(params.mainloop.tma_load_a), b = map_of(params.mainloop.tma_load_b);
  const TensorMap d = map_of(params.epilogue.tma_store_d);
  const auto& x_scale = cute::get<1>(params.epilogue.thread);
  const auto& w_scale = cute::get<2>(params.epilogue.thread);
  const auto& bias = cute::get<3>(params.epilogue.thread);
  const auto [m, n, k, batches] = params.problem_shape;
  using Two = cutlass::Array<float, 2>;
  const auto twice = [](auto value) { return Two{{static_cast<float>(value), static_cast<float>(value)}}; };
  for (int row = 0; row < m; ++row) {
    for (int col = 0; col < n; ++col) {
      typename Gemm::Accumulator sum = 0;
      for (int i = 0; i < k; ++i)
        sum += typename Gemm::Accumulator(a.at<In>(row, i)) * typename Gemm::Accumulator(b.at<In>(col, i));
      d.at<Out>(row, col) = typename Finish<Gemm::kInt8, Out>::template Function<Two>()(
          twice(sum), twice(x_scale.ptr_col[row * cute::get<0>(x_scale.dCol)]),
          twice(w_scale.ptr_row[col * cute::get<1>(w_scale.dRow)]),
          twice(bias.ptr_row != nullptr ? bias.ptr_row[col] : bias.null_default),
          cute::get<4>(params.epilogue.thread))[col % 2];
    }
  }
}

// Two of the kernels, one for each width of output: they are slow to compile, and all share `arguments`.
const Problem cutlass_product("cutlass", [](Request& r) {
  using cuda::Library;
  const Product p = product_of(r);
  const int multiprocessors = r.integer("gpu.multiprocessors");
  const cuda::Plan plan =
      cuda::plan_product(p, 0, {90, multiprocessors, set_of(Library::int8) | set_of(Library::e4m3_to_fp32)});
  if (plan.kernel != cuda::Kernel::cutlass || plan.x != cuda::PackAs::none || plan.w != cuda::PackAs::none) {
    fault("this product is not one that CUTLASS reads in place");
  }
  const auto operand = [&](const Quantized& q) {
    return cuda::Operand{q.data, q.layout.rows, p.k, nullptr, cuda::BlockFinder(q.layout), nullptr};
  };
  const cuda::Operands op{p, plan, operand(p.x), operand(p.w), nullptr, nullptr, nullptr, multiprocessors};
  plan.library == Library::int8 ? multiply<hopper::Dense8<int8_t>>(r, op)
                                : multiply<hopper::Dense8<hopper::E4m3, float>>(r, op);
});

}  // namespace
}  // namespace qk::emulator

cudaError_t cudaGetDevice(int*) { qk::emulator::fault("CUTLASS was not told the number of multiprocessors"); }

// The driver's function, with the conditions that its documentation states.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  using namespace qk::emulator;
  const int bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8     ? 1
                    : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4
                                                              : 2;
  bool valid = rank == 3 && sizes[2] == 1 && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  valid = valid && reinterpret_cast<uintptr_t>(map) % 64 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
  valid = valid && box[0] * bytes % 16 == 0 &&
          (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * bytes <= 16u << swizzle);
  for (cuuint32_t i = 0; valid && i < rank; ++i) {
    valid = sizes[i] > 0 && sizes[i] <= 1ull << 32 && box[i] > 0 && box[i] <= 256;
    valid = valid && (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
  }
  if (!valid) fault("the driver would refuse this tensor map");
  const TensorMap recorded{static_cast<uint8_t*>(data), sizes[0], sizes[1], strides[0]};
  memcpy(map, &recorded, sizeof(recorded));
  return CUDA_SUCCESS;
}
