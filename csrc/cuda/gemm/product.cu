// A product: plan it, pack the operands that its kernel cannot read in place, and launch.
#include "cuda/gemm/kernels.h"

#include <algorithm>

#include "cuda/common/device.h"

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
  if (pack.as != PackAs::copy) pack.factors = arena.take<float>(pack.rows);
  return pack;
}

Operand operand_of(const Pack& pack) {
  const void* own = pack.is_quantized ? pack.q.data : pack.dense.data;
  const void* data = pack.as == PackAs::none ? own : pack.data;
  return {static_cast<const uint8_t*>(data), packed_rows(pack), pack.pitch, pack.factors, pack.blocks};
}

struct Work {
  Plan plan;
  Pack x, w;
};

Work prepare(const Product& p, const Device& device, Arena& arena) {
  const Plan plan = plan_product(p, target_of(device));
  const int64_t x_pitch = plan.chunks * plan.x_chunk, w_pitch = plan.chunks * plan.w_chunk;
  const Quantized x = p.x_is_quantized ? p.x : Quantized{};
  const Pack x_pack{plan.x,    p.m,     p.k,     p.x_is_quantized, x, blocks_of(x.layout),
                    p.x_dense, nullptr, x_pitch, nullptr};
  const Pack w_pack{plan.w, p.n, p.k, true, p.w, blocks_of(p.w.layout), {}, nullptr, w_pitch, nullptr};
  return {plan, reserved(x_pack, arena), reserved(w_pack, arena)};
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
  // sm_90a code runs on that very architecture, and has no PTX for later ones.
  return {info.arch, info.multiprocessors, kWithCutlass && info.capability == 90 && info.arch == 90};
}

int64_t scratch_bytes(const Product& problem, const Device& device) {
  Arena arena{nullptr};
  prepare(problem, device, arena);
  return arena.used;
}

void run(const Product& problem, const Device& device, void* scratch) {
  Arena arena{scratch};
  const Work work = prepare(problem, device, arena);
  run_pack(work.x, device);
  run_pack(work.w, device);
  const Operands operands{problem, work.plan, operand_of(work.x), operand_of(work.w)};
  if constexpr (kWithCutlass) {
    if (work.plan.kernel == Kernel::cutlass) return run_cutlass(operands, device);
  }
  if (work.plan.kernel == Kernel::gemv) return run_gemv(operands, device);
  work.plan.math == Math::decode ? run_gemm_decode(operands, device) : run_gemm(operands, device);
}

}  // namespace qk::cuda
