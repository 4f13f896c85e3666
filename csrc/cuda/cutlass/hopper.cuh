// The kernels for Hopper, which use TMA and wgmma.
#pragma once

#include "cuda/cutlass/gemm.cuh"

namespace qk::cuda::cutlass_gemm::hopper {

using E4m3 = cutlass::float_e4m3_t;

// Two warpgroups take turns at whole tiles, so one's epilogue hides behind the other's products.
struct TakingTurns : Description {
  using Arch = cutlass::arch::Sm90;
  using Cluster = Sizes<2, 1, 1>;  // Two tiles of x share each load of w.
  using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized;
};

// Two warpgroups share a tile. FP8 needs that for its second set of accumulators, which adds up short sums.
struct Sharing : TakingTurns {
  using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
};

template <class Code, class Result = Bits16>
struct Dense8 : std::conditional_t<std::is_same_v<Code, int8_t>, TakingTurns, Sharing> {
  using In = Code;
  using Out = Result;
  using Tile = Sizes<128, 128, kShortSumTerms>;
};

// Narrow tiles keep every multiprocessor reading w. Two of them share each load of x.
template <class Code>
struct FewRows : TakingTurns {
  using In = Code;
  using Tile = Sizes<kCutlassFewRowsTile.x_rows, kCutlassFewRowsTile.w_rows, kShortSumTerms>;
  using Cluster = Sizes<1, 2, 1>;
};

template <cute::GMMA::Major kXMajor>
using ScalesBy128 =
    cutlass::detail::Sm90BlockwiseScaleConfig<1, 128, kShortSumTerms, kXMajor, cute::GMMA::Major::K>;

struct Blocks : Dense8<E4m3> {
  using BlockScales = ScalesBy128<cute::GMMA::Major::MN>;
  using Cluster = Sizes<1, 2, 1>;  // A single tile of x then wastes no multiprocessor.
  using MainSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise;
};

template <class Code>
struct Grouped : Dense8<Code> {
  static constexpr bool kGrouped = true;
  using Cluster = Sizes<1, 2, 1>;  // Many experts have a single tile of x.
  using MainSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

// A group may start at any row, so x's scales are read as they are stored, without TMA.
struct GroupedBlocks : Grouped<E4m3> {
  using BlockScales = ScalesBy128<cute::GMMA::Major::K>;
  using MainSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise;
};

}  // namespace qk::cuda::cutlass_gemm::hopper
