// The kernels for GeForce and RTX Blackwell, which use TMA and block-scaled mma. CUTLASS has no int8 for
// them.
#include "cuda/cutlass/launch.cuh"

namespace qk::cuda::cutlass_gemm {
namespace sm120 {

struct E4m3 : Description {
  using Arch = cutlass::arch::Sm120;
  using In = cutlass::float_e4m3_t;
  using Tile = Sizes<128, 128, 64>;  // Twice the depth would leave 99 KB with only two stages.
  using Cluster = Sizes<1, 1, 1>;
  using MainSchedule = cutlass::gemm::collective::KernelScheduleAuto;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
};

template <class Scaled, class Schedule>
struct Scaling : E4m3 {
  using OpClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using In = Scaled;
  using Tile = Sizes<128, 128, 128>;
  using MainSchedule = Schedule;
};

template <class Scaled, class Schedule>
struct BlockScaled : Scaling<Scaled, Schedule> {};

}  // namespace sm120

// nvcc spells out the type of a kernel's parameter for the host compiler, and 13.0 gets these kernels' wrong.
// So they have one that it can name after the description.
template <class Scaled, class Schedule>
struct Gemm<sm120::BlockScaled<Scaled, Schedule>> : Gemm<sm120::Scaling<Scaled, Schedule>> {
  using Real = typename Gemm<sm120::Scaling<Scaled, Schedule>>::Kernel;

  struct Kernel : Real {
    struct Params : Real::Params {};

    static Params to_underlying_arguments(const typename Real::Arguments& arguments, void* workspace) {
      return {Real::to_underlying_arguments(arguments, workspace)};
    }
  };
};

namespace sm120 {

const CutlassEntry kEntries[] = {
    entry<E4m3>(Library::e4m3),
    entry<BlockScaled<cutlass::nv_float4_t<cutlass::float_e2m1_t>,
                      cutlass::gemm::KernelTmaWarpSpecializedNvf4Sm120>>(Library::nvfp4),
    entry<BlockScaled<cutlass::mx_float4_t<cutlass::float_e2m1_t>,
                      cutlass::gemm::KernelTmaWarpSpecializedMxf4Sm120>>(Library::mxfp4),
    entry<BlockScaled<cutlass::mx_float8_t<cutlass::float_e4m3_t>,
                      cutlass::gemm::KernelTmaWarpSpecializedMxf8f6f4Sm120>>(Library::mxfp8),
};

}  // namespace sm120
}  // namespace qk::cuda::cutlass_gemm
