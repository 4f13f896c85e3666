// The epilogue of every CUTLASS kernel: scales, bias and activation, in the order of our own kernels.
//
// A kernel takes long to compile, so one serves both fp16 and bf16 outputs. CUTLASS takes the output and the
// bias for bf16 and only moves their bits; the function here reads and writes them as what they are.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "cuda/common/dense.cuh"
#include "cuda/gemm/scale_layouts.h"
#include "cuda/gemm/scaling.cuh"

namespace qk::cuda::cutlass_gemm {

namespace fusion = cutlass::epilogue::fusion;

using Bits16 = cutlass::bfloat16_t;

struct FinishArguments {
  Activation activation;
  bool is_half;
};

// The whole epilogue is one node, so that its order of operations is ours and not CUTLASS's. It gets a few of
// a thread's values at a time, as floats.
template <bool kExactInt8, class Out>
struct Finish {
  template <class Floats>
  struct Function {
    using Arguments = FinishArguments;

    __device__ __forceinline__ auto operator()(const Floats& sum, const Floats& x_scale,
                                               const Floats& w_scale, Floats bias,
                                               const Arguments& arguments) const {
      constexpr int kCount = Floats::kElements;
      constexpr bool k16Bits = std::is_same_v<Out, Bits16>;
      if (k16Bits && arguments.is_half) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) bias[i] = unpack_pair<__half>(bit_cast<uint32_t>(bias[i])).y;
      }
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = sum[i];
      finish<kExactInt8>(values, x_scale, w_scale, bias, arguments.activation);

      cutlass::Array<Out, kCount> out;
      if constexpr (k16Bits) {
        static_assert(kCount % 2 == 0);
        uint32_t words[kCount / 2];
        const auto round_to = [&](auto type) {
#pragma unroll
          for (int i = 0; i < kCount / 2; ++i)
            words[i] = pack_pair<decltype(type)>(values[2 * i], values[2 * i + 1]);
        };
        arguments.is_half ? round_to(__half{}) : round_to(__nv_bfloat16{});
        memcpy(out.raw_data(), words, sizeof(words));
      } else {
        memcpy(out.raw_data(), values, sizeof(values));
      }
      return out;
    }
  };
};

// `BlockTile` is what one thread block stores. With groups, each pointer is to an array of them.
template <bool kExactInt8, class Out, class BlockTile, bool kGrouped>
struct Fusion {
  template <class T>
  using Source = std::conditional_t<kGrouped, T*, T>;
  // A `bool` stride chooses at run time between a vector and one scale for the tensor. The last argument says
  // that a pointer is only as aligned as its element.
  using XScale =
      fusion::Sm90ColBroadcast<0, BlockTile, Source<float>, float, cute::Stride<bool, cute::_0, int64_t>, 1>;
  using WScale =
      fusion::Sm90RowBroadcast<0, BlockTile, Source<float>, float, cute::Stride<cute::_0, bool, int64_t>, 1>;
  using Bias = fusion::Sm90RowBroadcast<0, BlockTile, Source<Out>, float,
                                        cute::Stride<cute::_0, cute::_1, int64_t>, 1>;
  using Root = fusion::Sm90Compute<Finish<kExactInt8, Out>::template Function, Out, float,
                                   cutlass::FloatRoundStyle::round_to_nearest>;
  using Tree = fusion::Sm90EVT<Root, fusion::Sm90AccFetch, XScale, WScale, Bias>;

  static typename Tree::Arguments arguments(const Operands& op, const Source<const float>* x_scales,
                                            const Source<const float>* w_scales,
                                            const Source<const Out>* biases) {
    const Product& p = op.problem;
    const RowScales x = row_scales(p.x, op.plan.math), w = row_scales(p.w, op.plan.math);
    // The second member stands in for a null pointer, and for columns past n. -0 has the same bits in fp16.
    const typename XScale::Arguments x_scale{
        x.data != nullptr ? x_scales : nullptr, 1.0f, {x.each_row, cute::_0{}, int64_t{0}}};
    const typename WScale::Arguments w_scale{
        w.data != nullptr ? w_scales : nullptr, 1.0f, {cute::_0{}, w.each_row, int64_t{0}}};
    const typename Bias::Arguments bias{p.bias.data != nullptr ? biases : nullptr, Out(kNoBias), {}};
    // The children, then their parent.
    return {{}, x_scale, w_scale, bias, {p.activation, p.out_dtype == DType::float16}};
  }
};

}  // namespace qk::cuda::cutlass_gemm
