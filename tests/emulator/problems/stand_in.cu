// CUTLASS's kernels cannot be emulated, so a plain loop is offered in their place. It reads only what they
// are given: packed operands, rearranged scales and the list of groups. That tests the kernels which prepare
// those, the choice among CUTLASS's, and the check of their first use. It shows nothing of CUTLASS itself.
#include "problems/stand_in.h"

#include <vector>

#include "cuda/common/dense.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/gemm/scale_layouts.h"
#include "cuda/gemm/scaling.cuh"
#include "formats/scale.h"

namespace qk::emulator {
namespace {

using namespace cuda;

float block_scale(const Operands& op, const Operand& operand, const Quantized& q, int64_t row,
                  int64_t block) {
  const Layout& layout = q.layout;
  if (op.plan.math == Math::block_scaled) {
    const uint8_t stored =
        static_cast<const uint8_t*>(operand.scales)[SwizzledScales(layout).offset(row, block)];
    return multiplier<float>(layout.scale.is_two_level() ? stored & 0x7F : stored, layout, 1.0f);
  }
  if (op.plan.math != Math::e4m3_blocks) return 1.0f;
  if (operand.scales != nullptr)
    return static_cast<const float*>(operand.scales)[TransposedScales(layout).index(row, block)];
  return static_cast<const float*>(q.scale)[row / layout.block_rows * layout.col_blocks + block];
}

std::vector<double> row_of(const Operands& op, const Operand& operand, const Quantized& q, int64_t matrix,
                           int64_t row) {
  const uint8_t* data = operand.data + (matrix * operand.rows + row) * operand.pitch;
  std::vector<double> values(op.problem.k);
  float scale = 1.0f;
  for (int64_t col = 0; col < op.problem.k; ++col) {
    const Layout& layout = q.layout;
    if (col % layout.block_cols == 0) scale = block_scale(op, operand, q, row, col / layout.block_cols);
    values[col] = double{scale} * decode_element(code_at(data, col, layout.element.bits), layout.element);
  }
  return values;
}

float epilogue_scale(const Operands& op, const Quantized& q, int64_t row) {
  const RowScales scales = row_scales(q, op.plan.math);
  return scales.data == nullptr ? 1.0f : scales.data[scales.each_row ? row : 0];
}

void multiply(const Operands& op, const GroupTile& group) {
  const Product& p = op.problem;
  const Quantized w = p.w.matrix(group.matrix);
  std::vector<std::vector<double>> weights;
  for (int64_t col = 0; col < p.n; ++col) weights.push_back(row_of(op, op.w, w, group.matrix, col));
  for (int64_t row = group.first; row < group.end - (planted == "unwritten"); ++row) {
    const std::vector<double> x = row_of(op, op.x, p.x, 0, row);
    for (int64_t col = 0; col < p.n; ++col) {
      float value[] = {static_cast<float>(dot(x.data(), weights[col].data(), p.k))};
      const float x_scale[] = {epilogue_scale(op, p.x, row)}, w_scale[] = {epilogue_scale(op, w, col)};
      const float bias[] = {p.bias.data != nullptr ? load_float(p.bias, group.matrix * p.n + col) : kNoBias};
      op.plan.math == Math::int8 ? finish<true>(value, x_scale, w_scale, bias, p.activation)
                                 : finish<false>(value, x_scale, w_scale, bias, p.activation);
      const bool spoiled = planted == "wrong" && row == p.m / 2 && col == p.n - 1;
      store_float(p.out, p.out_dtype, row * p.n + col, spoiled ? value[0] * 1.01f : value[0]);
    }
  }
}

void stand_in(const Operands& op, const cuda::Device& device) {
  if (planted == "refused") check(cudaErrorInvalidValue, "the CUTLASS product", device);
  if (op.group_tiles == nullptr) return multiply(op, {0, static_cast<uint32_t>(op.problem.m), 0});
  for (int64_t i = 0; i < op.plan.x_tiles; ++i) {
    if (op.group_tiles[i].first < op.group_tiles[i].end) multiply(op, op.group_tiles[i]);
  }
}

// The same kernels for each card as the files in csrc/cuda/cutlass have, which a test checks.
const bool offered = [] {
  const auto offer = [](int capability, std::initializer_list<Library> kernels) {
    for (const Library kernel : kernels) CutlassEntry(capability, kernel, stand_in);
  };
  offer(90, {Library::int8, Library::e4m3, Library::int8_to_fp32, Library::e4m3_to_fp32,
             Library::int8_few_rows, Library::e4m3_few_rows, Library::e4m3_blocks, Library::grouped_int8,
             Library::grouped_e4m3, Library::grouped_e4m3_blocks});
  offer(100, {Library::int8, Library::e4m3, Library::nvfp4, Library::mxfp4, Library::mxfp8});
  offer(120, {Library::e4m3, Library::nvfp4, Library::mxfp4, Library::mxfp8});
  return true;
}();

}  // namespace

}  // namespace qk::emulator
