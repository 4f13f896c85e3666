// A CUTLASS kernel as a type, made from a short description, and its arguments. A host compiler can build
// this file, which is how tests/emulator/test_cutlass.py checks it.
//
// x is CUTLASS's A, [m, k] row-major. w is its B, [k, n] column-major, which is the same memory as [n, k].
#pragma once

#include "cuda/cutlass/epilogue.cuh"
// After <cutlass/cutlass.h>, which that includes.
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace qk::cuda::cutlass_gemm {

template <int... kSizes>
using Sizes = cute::Shape<cute::Int<kSizes>...>;

// A description derives from this, and adds `Arch`, `In`, `Tile`, `Cluster`, `MainSchedule` and
// `EpilogueSchedule`.
struct Description {
  using OpClass = cutlass::arch::OpClassTensorOp;
  using Out = Bits16;
  using BlockScales = void;  // For Math::e4m3_blocks, the layouts of both operands' scales.
  static constexpr bool kGrouped = false;
  static constexpr int kBlocksInTile = 1;  // Along m.
};

template <class BlockScales, class LayoutA, class LayoutB>
struct OperandLayouts {
  template <class T>
  using Like = std::conditional_t<std::is_pointer_v<LayoutA>, T*, T>;
  using A = cute::tuple<LayoutA, Like<typename BlockScales::LayoutSFA>>;
  using B = cute::tuple<LayoutB, Like<typename BlockScales::LayoutSFB>>;
};

template <class LayoutA, class LayoutB>
struct OperandLayouts<void, LayoutA, LayoutB> {
  using A = LayoutA;
  using B = LayoutB;
};

// The type of a code. For block-scaled tensor cores, `In` also names that of its scale.
template <class In, class = void>
struct CodeOf {
  using Type = In;
};

template <class In>
struct CodeOf<In, std::void_t<typename In::ScaleFactorType>> {
  using Type = typename In::DataType;
};

template <class D>
struct Gemm : D {
  using typename D::Arch, typename D::In, typename D::Out, typename D::Tile, typename D::Cluster;
  using Code = typename CodeOf<In>::Type;
  static constexpr bool kInt8 = std::is_same_v<In, int8_t>, kBlockScaled = !std::is_same_v<Code, In>;
  static constexpr int kBits = cutlass::sizeof_bits<Code>::value;
  using Accumulator = std::conditional_t<kInt8, int32_t, float>;

  template <class Layout>
  using ForEachGroup = std::conditional_t<D::kGrouped, Layout*, Layout>;
  using RowMajor = ForEachGroup<cutlass::layout::RowMajor>;
  using Layouts =
      OperandLayouts<typename D::BlockScales, RowMajor, ForEachGroup<cutlass::layout::ColumnMajor>>;
  static constexpr int kTileRows = cute::size<0>(Tile{}), kTileCols = cute::size<1>(Tile{}),
                       kTileDepth = cute::size<2>(Tile{});
  using BlockTile = Sizes<kTileRows / D::kBlocksInTile, kTileCols, kTileDepth>;
  using Fused = Fusion<kInt8, Out, BlockTile, D::kGrouped>;

  static constexpr int kInAlignment = 128 / kBits, kOutAlignment = 16 / sizeof(Out);
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, typename D::OpClass, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator,
      float, void, RowMajor, kOutAlignment, Out, RowMajor, kOutAlignment, typename D::EpilogueSchedule,
      typename Fused::Tree>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, typename D::OpClass, In, typename Layouts::A, kInAlignment, In, typename Layouts::B, kInAlignment,
      Accumulator, Tile, Cluster, Stages, typename D::MainSchedule>::CollectiveOp;
  using Shape = std::conditional_t<D::kGrouped, cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                                   cute::Shape<int, int, int, int>>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= (Arch::kMinComputeCapability == 120 ? 99 : 227) * 1024,
                "the most that the card gives a block");

  // Packed rows are zero from k to the pitch.
  static __host__ __device__ int depth(const Operands& op) {
    return static_cast<int>(op.x.pitch * 8 / kBits);
  }
};

// For a kernel without groups. Hopper's FP8 sums end after four instructions by default: kShortSumTerms.
template <class G>
typename G::Kernel::Arguments arguments(const Operands& op, int device) {
  using Out = typename G::Out;
  const Product& p = op.problem;
  const int m = static_cast<int>(p.m), n = static_cast<int>(p.n), k = G::depth(op);
  typename G::Kernel::Arguments args{};
  args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  args.problem_shape = {m, n, k, 1};
  auto& in = args.mainloop;
  in.ptr_A = reinterpret_cast<decltype(in.ptr_A)>(op.x.data);
  in.ptr_B = reinterpret_cast<decltype(in.ptr_B)>(op.w.data);
  in.dA = in.dB = {int64_t{k}, cute::_1{}, int64_t{0}};
  if constexpr (G::kBlockScaled) {
    using Scales = typename G::Mainloop::Sm1xxBlkScaledConfig;
    in.ptr_SFA = static_cast<decltype(in.ptr_SFA)>(op.x.scales);
    in.ptr_SFB = static_cast<decltype(in.ptr_SFB)>(op.w.scales);
    in.layout_SFA = Scales::tile_atom_to_shape_SFA(args.problem_shape);
    in.layout_SFB = Scales::tile_atom_to_shape_SFB(args.problem_shape);
  } else if constexpr (!std::is_void_v<typename G::BlockScales>) {
    const auto padded = cute::make_shape(static_cast<int>(TransposedScales(p.x.layout).pitch), n, k, 1);
    in.ptr_SFA = static_cast<const float*>(op.x.scales);
    in.ptr_SFB = static_cast<const float*>(p.w.scale);
    in.layout_SFA = G::BlockScales::tile_atom_to_shape_SFA(padded);
    in.layout_SFB = G::BlockScales::tile_atom_to_shape_SFB(padded);
  }
  args.epilogue.ptr_D = static_cast<Out*>(p.out);
  args.epilogue.dD = {p.n, cute::_1{}, int64_t{0}};
  args.epilogue.thread =
      G::Fused::arguments(op, row_scales(p.x, op.plan.math).data, row_scales(p.w, op.plan.math).data,
                          static_cast<const Out*>(p.bias.data));

  args.hw_info.device_id = device;
  args.hw_info.sm_count = op.multiprocessors;
  if constexpr (G::Arch::kMinComputeCapability == 90) {
    // Bands of tiles share their operands in L2. The scheduler pads the grid to whole bands, and computes the
    // padding too, so take the widest that needs none.
    constexpr int kRows = G::kTileRows * cute::size<0>(typename G::Cluster{});
    constexpr int kCols = G::kTileCols * cute::size<1>(typename G::Cluster{});
    int band = 8;
    while (band > 1 && (ceil_div(m, kRows) % band != 0 || ceil_div(n, kCols) % band != 0)) band /= 2;
    args.scheduler.max_swizzle_size = band;
  }
  return args;
}

}  // namespace qk::cuda::cutlass_gemm
