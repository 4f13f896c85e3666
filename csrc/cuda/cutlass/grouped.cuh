// The arguments of a grouped CUTLASS kernel. It reads each group's shape and pointers from arrays in the
// workspace, which are filled on the device, since only that knows the offsets.
#pragma once

#include "cuda/cutlass/gemm.cuh"

namespace qk::cuda::cutlass_gemm {

template <class G>
struct GroupArrays {
  using Code = typename G::Code;
  using Out = typename G::Out;
  static constexpr bool kBlocks = !std::is_void_v<typename G::BlockScales>;
  // Any type will do for layouts that the kernel does not have.
  using Scales = std::conditional_t<kBlocks, typename G::BlockScales,
                                    cutlass::detail::Sm90BlockwiseScaleConfig<1, 1, 1>>;
  using Stride = typename G::Kernel::InternalStrideA;

  const Code **x, **w;
  const float **x_scales, **w_scales;
  const Out** biases;
  Out** outs;
  Stride *in_strides, *out_strides;
  cute::Shape<int, int, int>* shapes;
  typename Scales::LayoutSFA* x_layouts;
  typename Scales::LayoutSFB* w_layouts;

  GroupArrays(uint8_t* next, int64_t groups) {
    const auto take = [&](auto*&... arrays) {
      static_assert((sizeof(*arrays) + ...) <= kWorkspaceGroupBytes);
      ((arrays = reinterpret_cast<std::remove_reference_t<decltype(arrays)>>(next),
        next += groups * sizeof(*arrays)),
       ...);
    };
    // The most aligned come first.
    take(x, w, x_scales, w_scales, biases, outs, in_strides, out_strides, shapes, x_layouts, w_layouts);
  }

  __host__ __device__ void fill(const Operands& op, int64_t index) const {
    const Product& p = op.problem;
    const GroupTile group = op.group_tiles[index];
    const int64_t row = group.first, matrix = group.matrix;
    const int m = static_cast<int>(group.end - group.first), n = static_cast<int>(p.n), k = G::depth(op);
    shapes[index] = {m, n, k};
    x[index] = reinterpret_cast<const Code*>(op.x.data + row * op.x.pitch);
    w[index] = reinterpret_cast<const Code*>(op.w.data + matrix * op.w.rows * op.w.pitch);
    x_scales[index] = static_cast<const float*>(p.x.scale) + op.x.blocks.at(row, 0);
    w_scales[index] = static_cast<const float*>(p.w.scale) + matrix * p.w.layout.blocks();
    biases[index] = p.bias.data != nullptr ? static_cast<const Out*>(p.bias.data) + matrix * p.n : nullptr;
    outs[index] = static_cast<Out*>(p.out) + row * p.n;
    in_strides[index] = {int64_t{k}, cute::_1{}, cute::_0{}};
    out_strides[index] = {p.n, cute::_1{}, cute::_0{}};
    if constexpr (kBlocks) {
      x_layouts[index] = Scales::tile_atom_to_shape_SFA(cute::make_shape(m, n, k, 1));
      w_layouts[index] = Scales::tile_atom_to_shape_SFB(cute::make_shape(m, n, k, 1));
    }
  }

  typename G::Kernel::Arguments arguments(const Operands& op, int device) const {
    typename G::Kernel::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    args.problem_shape = {static_cast<int>(op.plan.x_tiles), shapes, nullptr};
    auto& in = args.mainloop;
    in.ptr_A = x;
    in.ptr_B = w;
    in.dA = in.dB = in_strides;
    if constexpr (kBlocks) {
      in.ptr_SFA = x_scales;
      in.ptr_SFB = w_scales;
      in.layout_SFA = x_layouts;
      in.layout_SFB = w_layouts;
    }
    args.epilogue.ptr_D = outs;
    args.epilogue.dD = out_strides;
    args.epilogue.thread = G::Fused::arguments(op, x_scales, w_scales, biases);
    args.hw_info.device_id = device;
    args.hw_info.sm_count = op.multiprocessors;
    return args;
  }
};

}  // namespace qk::cuda::cutlass_gemm
