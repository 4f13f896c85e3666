// A product: plan it, prepare in scratch what its kernel cannot read in place, and launch.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/scale_layouts.h"

namespace qk::cuda {
namespace {

// Hands out consecutive pieces of scratch. From a null base it only measures.
struct Arena {
  void* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const int64_t start = used;
    used += round_up(count * static_cast<int64_t>(sizeof(T)), 128);
    return base == nullptr ? nullptr : reinterpret_cast<T*>(static_cast<uint8_t*>(base) + start);
  }
};

int64_t packed_rows(const Pack& pack) { return pack.rows * (pack.as == PackAs::bfloat_pair ? 2 : 1); }

Pack reserved(Pack pack, Arena& arena) {
  if (pack.as == PackAs::none) return pack;
  pack.data = arena.take<uint8_t>(packed_rows(pack) * pack.pitch);
  if (pack.as != PackAs::copy && pack.as != PackAs::dequantized) pack.factors = arena.take<float>(pack.rows);
  return pack;
}

Operand operand_of(const Pack& pack) {
  const void* own = pack.is_quantized ? pack.q.data : pack.dense.data;
  const void* data = pack.as == PackAs::none ? own : pack.data;
  return {static_cast<const uint8_t*>(data), packed_rows(pack), pack.pitch, pack.factors, pack.blocks};
}

struct Work {
  Pack x, w;
  Operands operands;
};

Work prepare(const GroupedProduct& problem, const Plan& plan, const Target& target, Arena& arena) {
  const Product& p = problem.all;
  const int64_t x_pitch = plan.chunks * plan.x_chunk, w_pitch = plan.chunks * plan.w_chunk;
  const Quantized codes = p.x_is_quantized ? p.x : Quantized{};
  const Pack x = reserved(
      {plan.x, p.m, p.k, p.x_is_quantized, codes, blocks_of(codes.layout), p.x_dense, nullptr, x_pitch},
      arena);
  Pack w = reserved({plan.w, p.n, p.k, true, p.w, blocks_of(p.w.layout), {}, nullptr, w_pitch}, arena);
  w.dtype = dtype_of(plan.math);

  Operands op{p, plan, operand_of(x), operand_of(w)};
  op.multiprocessors = target.multiprocessors;
  if (problem.groups != 0) op.group_tiles = arena.take<GroupTile>(plan.x_tiles);
  if (plan.leaves_sums) op.partial_sums = arena.take<float>(plan.splits * p.m * round_up(p.n, 4));
  if (plan.kernel != Kernel::cutlass) return {x, w, op};

  if (problem.groups != 0) {
    op.workspace = arena.take<uint8_t>(plan.x_tiles * kWorkspaceGroupBytes +
                                       target.multiprocessors * kWorkspaceMultiprocessorBytes);
  } else if (plan.math == Math::e4m3_blocks) {
    op.x.scales = arena.take<uint8_t>(TransposedScales(p.x.layout).bytes());
  } else if (plan.math == Math::block_scaled) {
    op.x.scales = arena.take<uint8_t>(SwizzledScales(p.x.layout).bytes());
    op.w.scales =
        p.swizzled != nullptr ? p.swizzled : arena.take<uint8_t>(SwizzledScales(p.w.layout).bytes());
  }
  return {x, w, op};
}

void multiply(const Operands& op, const Device& device) {
  if (op.plan.kernel == Kernel::cutlass) return run_cutlass(op, device);
  if (op.plan.kernel == Kernel::cublas) return run_cublas(op, device);
  if (op.plan.kernel == Kernel::gemv) return run_gemv(op, device);
  if (op.plan.math == Math::int4) return run_gemm_int4(op, device);
  op.plan.math == Math::decode ? run_gemm_decode(op, device) : run_gemm(op, device);
}

}  // namespace

BlockFinder blocks_of(Layout layout) {
  // Nothing is looked up along an axis that has no length.
  for (int64_t* size : {&layout.cols, &layout.block_rows, &layout.block_cols})
    *size = std::max<int64_t>(*size, 1);
  return BlockFinder(layout);
}

Target target_of(const Device& device) {
  const DeviceInfo& info = info_of(device);
  return {info.arch, info.multiprocessors, device.admitted};
}

int64_t product_scratch_bytes(const GroupedProduct& problem, const Target& target) {
  const Plan plan = plan_product(problem.all, problem.groups, target);
  Arena arena{nullptr};
  if (plan.kernel != Kernel::grouped) prepare(problem, plan, target, arena);
  return arena.used;
}

void run_product(const GroupedProduct& problem, const Target& target, const Device& device, void* scratch) {
  const Plan plan = plan_product(problem.all, problem.groups, target);
  if (plan.kernel == Kernel::grouped) return run_gemm_grouped(problem, device);
  Arena arena{scratch};
  const auto [x, w, op] = prepare(problem, plan, target, arena);
  run_pack(x, device);
  run_pack(w, device);
  if (op.x.scales != nullptr) run_arrange_scales(op, device);
  if (op.group_tiles != nullptr) run_group_tiles(problem, op, device);
  multiply(op, device);
  if (plan.leaves_sums) run_add_splits(op, device);
  run_redo(op, device);
}

int64_t swizzled_bytes(const Product& problem, const Device& device) {
  const bool swizzles = plan_product(problem, 0, target_of(device)).math == Math::block_scaled;
  return swizzles ? SwizzledScales(problem.w.layout).bytes() : 0;
}

int64_t scratch_bytes(const Product& problem, const Device& device) {
  return product_scratch_bytes({problem, 0, nullptr}, target_of(device));
}

void run(const Product& problem, const Device& device, void* scratch) {
  run_product({problem, 0, nullptr}, target_of(device), device, scratch);
}

int64_t scratch_bytes(const GroupedProduct& problem, const Device& device) {
  return problem.groups == 0 ? 0 : product_scratch_bytes(problem, target_of(device));
}

void run(const GroupedProduct& problem, const Device& device, void* scratch) {
  // Without experts there are only zeros to write.
  problem.groups == 0 ? run_gemm_grouped(problem, device)
                      : run_product(problem, target_of(device), device, scratch);
}

}  // namespace qk::cuda
