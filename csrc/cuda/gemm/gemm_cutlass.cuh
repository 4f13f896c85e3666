// The CUTLASS kernels for Hopper, as types, and their arguments. A host compiler can build this file, which
// is how tests/emulator/test_cutlass.py checks it.
//
// x is CUTLASS's A, [m, k] row-major. w is its B, [k, n] column-major, which is the same memory as [n, k].
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/scaling.cuh"

namespace qk::cuda::hopper {

namespace fusion = cutlass::epilogue::fusion;

struct FinishArguments {
  Activation activation;
};

// The whole epilogue is one node, so that its order of operations is this file's and not CUTLASS's. It gets a
// few of a thread's values at a time, as floats, and CUTLASS rounds what it returns to nearest even.
template <bool kExactInt8>
struct Finish {
  template <class Floats>
  struct Function {
    using Arguments = FinishArguments;

    __device__ __forceinline__ Floats operator()(const Floats& sum, const Floats& x_scale,
                                                 const Floats& w_scale, const Floats& bias,
                                                 const Arguments& arguments) const {
      constexpr int kCount = Floats::kElements;
      // The tensor cores may be idle meanwhile, so rare cases cost one branch for all the values.
      bool moderate = true;
#pragma unroll
      for (int i = 0; i < kCount; ++i) moderate &= is_moderate(x_scale[i]) & is_moderate(w_scale[i]);
      Floats out;
      if (kExactInt8 || moderate) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) out[i] = scaled_sum<true>(sum[i], x_scale[i], w_scale[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) out[i] = scaled_sum<false>(sum[i], x_scale[i], w_scale[i]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) out[i] = __fadd_rn(out[i], bias[i]);
      if (arguments.activation != Activation::none) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) out[i] = activate(out[i], arguments.activation);
      }
      return out;
    }
  };
};

template <class In, class Out>
struct Gemm {
  static constexpr bool kInt8 = std::is_same_v<In, int8_t>;
  using Accumulator = std::conditional_t<kInt8, int32_t, float>;
  // FP8 sums may run for 64 terms (see Mma::kShortSums), and CUTLASS ends them only between steps along k.
  static constexpr int kDepth = kInt8 ? 128 : 64;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<kDepth>>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;  // Two tiles of x share each load of w.

  // With int8, two warpgroups take turns at whole tiles, so one's epilogue hides behind the other's products.
  // FP8 needs a second set of accumulators, for adding up its short sums in fp32, so they share a tile.
  using MainSchedule = std::conditional_t<kInt8, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                                          cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  using EpilogueSchedule = std::conditional_t<kInt8, cutlass::epilogue::TmaWarpSpecialized,
                                              cutlass::epilogue::TmaWarpSpecializedCooperative>;

  // A `bool` stride chooses at run time between a vector and one scale for the tensor. The last argument says
  // that a pointer is only as aligned as its element.
  using XScale = fusion::Sm90ColBroadcast<0, Tile, float, float, cute::Stride<bool, cute::_0, int64_t>, 1>;
  using WScale = fusion::Sm90RowBroadcast<0, Tile, float, float, cute::Stride<cute::_0, bool, int64_t>, 1>;
  using Bias = fusion::Sm90RowBroadcast<0, Tile, Out, float, cute::Stride<cute::_0, cute::_1, int64_t>, 1>;
  using Root = fusion::Sm90Compute<Finish<kInt8>::template Function, Out, float,
                                   cutlass::FloatRoundStyle::round_to_nearest>;
  using Tree = fusion::Sm90EVT<Root, fusion::Sm90AccFetch, XScale, WScale, Bias>;

  static constexpr int kOutAlignment = 16 / sizeof(Out);
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, Accumulator, float, void, cutlass::layout::RowMajor,
      kOutAlignment, Out, cutlass::layout::RowMajor, kOutAlignment, EpilogueSchedule, Tree>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, In, cutlass::layout::RowMajor, 16, In,
      cutlass::layout::ColumnMajor, 16, Accumulator, Tile, Cluster, Stages, MainSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= 227 * 1024, "the most that sm_90 gives a block");

  static typename Kernel::Arguments arguments(const Operands& op, int device, int multiprocessors) {
    const Product& p = op.problem;
    const int m = static_cast<int>(p.m), n = static_cast<int>(p.n);
    typename Kernel::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {m, n, static_cast<int>(op.x.pitch),
                          1};  // Packed rows are zero from k to the pitch.
    args.mainloop.ptr_A = reinterpret_cast<const In*>(op.x.data);
    args.mainloop.dA = {op.x.pitch, cute::_1{}, int64_t{0}};
    args.mainloop.ptr_B = reinterpret_cast<const In*>(op.w.data);
    args.mainloop.dB = {op.w.pitch, cute::_1{}, int64_t{0}};
    if constexpr (!kInt8) args.mainloop.mma_promotion_interval = kDepth / 32;  // In instructions.
    args.epilogue.ptr_D = static_cast<Out*>(p.out);
    args.epilogue.dD = {p.n, cute::_1{}, int64_t{0}};

    // The second member stands in for a null pointer, and for columns past n.
    const typename XScale::Arguments x_scale{
        static_cast<const float*>(p.x.scale), 1.0f, {p.x.layout.row_blocks > 1, cute::_0{}, int64_t{0}}};
    const typename WScale::Arguments w_scale{
        static_cast<const float*>(p.w.scale), 1.0f, {cute::_0{}, p.w.layout.row_blocks > 1, int64_t{0}}};
    const typename Bias::Arguments bias{static_cast<const Out*>(p.bias.data), Out(kNoBias), {}};
    args.epilogue.thread = {{}, x_scale, w_scale, bias, {p.activation}};  // The children, then their parent.

    args.hw_info.device_id = device;
    args.hw_info.sm_count = multiprocessors;
    // Bands of tiles share their operands in L2. The scheduler pads the grid to whole bands, and computes the
    // padding too, so take the widest that needs none.
    int band = 8;
    while (band > 1 && (ceil_div(m, 256) % band != 0 || ceil_div(n, 128) % band != 0)) band /= 2;
    args.scheduler.max_swizzle_size = band;
    return args;
  }
};

}  // namespace qk::cuda::hopper
