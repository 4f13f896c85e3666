// The kernels for data-centre Blackwell, which use tcgen05. Two multiprocessors share each tile.
#include "cuda/cutlass/launch.cuh"

namespace qk::cuda::cutlass_gemm::sm100 {

// 128 columns leave tensor memory for block scales and two sets of accumulators.
template <class Code, int kDepth>
struct Dense : Description {
  using Arch = cutlass::arch::Sm100;
  using In = Code;
  using Tile = Sizes<256, 128, kDepth>;
  using Cluster = Sizes<2, 1, 1>;
  static constexpr int kBlocksInTile = 2;
  using MainSchedule = cutlass::gemm::KernelTmaWarpSpecialized2SmSm100;
  using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized2Sm;
};

template <class Scaled, int kDepth, class Schedule>
struct BlockScaled : Dense<Scaled, kDepth> {
  using OpClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using MainSchedule = Schedule;
};

const CutlassEntry kEntries[] = {
    entry<Dense<int8_t, 128>>(Library::int8),
    entry<Dense<cutlass::float_e4m3_t, 128>>(Library::e4m3),
    entry<BlockScaled<cutlass::nv_float4_t<cutlass::float_e2m1_t>, 256,
                      cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100>>(Library::nvfp4),
    entry<BlockScaled<cutlass::mx_float4_t<cutlass::float_e2m1_t>, 256,
                      cutlass::gemm::KernelTmaWarpSpecialized2SmMxf4Sm100>>(Library::mxfp4),
    entry<BlockScaled<cutlass::mx_float8_t<cutlass::float_e4m3_t>, 128,
                      cutlass::gemm::KernelTmaWarpSpecialized2SmMxf8f6f4Sm100>>(Library::mxfp8),
};

}  // namespace qk::cuda::cutlass_gemm::sm100
