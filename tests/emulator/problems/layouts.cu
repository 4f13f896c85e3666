// Compares with CUTLASS's, entry by entry: the emulator's fragment layouts, which follow the PTX ISA, and our
// swizzle of block scales.
#include <cuda_runtime.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm89.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "cuda/gemm/scale_layouts.h"
#include "fragments.h"
#include "request.h"

namespace qk::emulator {
namespace {

// `index_of(lane, i)` is ours. A CUTLASS layout maps the same pair to an index into a column-major matrix.
template <class Layout, class Index>
void compare(Request& r, const std::string& name, Layout layout, Index index_of) {
  int same = 0;
  for (int lane = 0; lane < cute::size<0>(layout); ++lane) {
    for (int i = 0; i < cute::size<1>(layout); ++i) same += layout(lane, i) == index_of(lane, i);
  }
  r.reply(name, same);
}

template <class Instruction>
void compare_mma(Request& r, const std::string& name) {
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr int kBytes = sizeof(typename Traits::ValTypeA);
  const auto index = [](Position at, int rows) { return at.row + at.col * rows; };
  compare(r, name + ".a", typename Traits::ALayout{},
          [&](int lane, int i) { return index(position_in_a(kBytes, lane, i), 16); });
  compare(r, name + ".b", typename Traits::BLayout{},
          [&](int lane, int i) { return index(position_in_b(kBytes, lane, i), 8); });
  compare(r, name + ".c", typename Traits::CLayout{},
          [&](int lane, int i) { return index(position_in_c(lane, i), 16); });
}

const Problem layouts("layouts", [](Request& r) {
  compare_mma<cute::SM80_16x8x32_S32S8S8S32_TN>(r, "int8");
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(r, "bfloat");
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(r, "half");
  compare_mma<cute::SM89_16x8x32_F32E4M3E4M3F32_TN>(r, "e4m3");
  compare_mma<cute::SM89_16x8x32_F32E5M2E5M2F32_TN>(r, "e5m2");
  // These layouts count bits: a lane gives an address of 128, and receives four words.
  using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  compare(r, "ldmatrix", Load::DstLayout{}, [](int lane, int bit) {
    const Position at = position_in_matrices(lane, bit / 32);
    return Load::SrcLayout{}(at.row, 32 * at.col + bit % 32);
  });
});

template <int kBlock>
void compare_swizzle(Request& r, const Layout& layout) {
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<kBlock>;
  const int rows = layout.rows, cols = layout.cols;
  const auto as_x = Config::tile_atom_to_shape_SFA(cute::make_shape(rows, 1, cols, 1));
  const auto as_w = Config::tile_atom_to_shape_SFB(cute::make_shape(1, rows, cols, 1));
  const cuda::SwizzledScales ours(layout);
  int same = 0;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; col += kBlock) {
      const int64_t offset = ours.offset(row, col / kBlock);
      same += as_x(row, col, 0) == offset && as_w(row, col, 0) == offset;
    }
  }
  r.reply("same", same);
  r.reply("bytes", ours.tile_bytes());
  r.reply("their_bytes", cute::size(cute::filter_zeros(as_x)));
}

const Problem swizzle("swizzle", [](Request& r) {
  const Layout layout = r.layout("q");
  layout.block_cols == 16 ? compare_swizzle<16>(r, layout) : compare_swizzle<32>(r, layout);
});

}  // namespace
}  // namespace qk::emulator
