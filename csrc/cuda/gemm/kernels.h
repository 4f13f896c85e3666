// What the product kernels are given, and their launchers. product.cu ties them together.
#pragma once

#include "cuda/backend.h"
#include "cuda/common/divider.h"
#include "cuda/gemm/product_plan.h"

namespace qk::cuda {

// With the libraries' kernels that admit() has allowed.
Target target_of(const Device& device);

// Unlike BlockFinder's constructor, it takes an empty matrix, and the blank layout of a float x.
BlockFinder blocks_of(Layout layout);

// An operand as a kernel reads it: the caller's own, or its packed copy. Rows are aligned, and zero past k.
struct Operand {
  const uint8_t* data;
  int64_t rows;          // Of one matrix.
  int64_t pitch;         // In bytes.
  const float* factors;  // Packed values only: what each of the problem's rows is still to be multiplied by.
  BlockFinder blocks;    // Of the problem's operand, if that is quantized.
  void* scales;          // Its block scales as scale_layouts.h lays them out, if CUTLASS needs that.
};

// Packed rows [first, end) of x, which meet one matrix of w. Those left over at the end of a list are empty.
struct GroupTile {
  uint32_t first, end, matrix;
};

struct Operands {
  Product problem;
  Plan plan;
  Operand x, w;
  GroupTile* group_tiles;  // [plan.x_tiles] in a grouped product, and otherwise null.
  void* partial_sums;      // [plan.splits, m, n rounded up to 4], if the plan leaves sums.
  uint8_t* workspace;      // For CUTLASS's grouped kernels.
  int multiprocessors;
};

// The workspace has this much for each group, and then for each multiprocessor.
constexpr int64_t kWorkspaceGroupBytes = 128, kWorkspaceMultiprocessorBytes = 1024;

// An operand on its way to scratch. It is `dense` unless `is_quantized`.
struct Pack {
  PackAs as;
  int64_t rows, cols;
  bool is_quantized;
  Quantized q;
  BlockFinder blocks;
  Dense dense;
  uint8_t* data;
  int64_t pitch;
  float* factors;
  DType dtype;  // For PackAs::dequantized.
};

// A product with one weight is passed as one without groups.
int64_t product_scratch_bytes(const GroupedProduct& problem, const Target& target);
void run_product(const GroupedProduct& problem, const Target& target, const Device& device, void* scratch);

// In the order in which they run.
void run_pack(const Pack& pack, const Device& device);
void run_arrange_scales(const Operands& operands, const Device& device);
void run_group_tiles(const GroupedProduct& problem, const Operands& operands, const Device& device);
void run_gemv(const Operands& operands, const Device& device);
void run_gemm(const Operands& operands, const Device& device);
void run_gemm_decode(const Operands& operands, const Device& device);
void run_gemm_int4(const Operands& operands, const Device& device);
void run_cublas(const Operands& operands, const Device& device);
void run_add_splits(const Operands& operands, const Device& device);
void run_redo(const Operands& operands, const Device& device);  // It does nothing for most plans.

// For experts whose weights no other kernel can read in place.
void run_gemm_grouped(const GroupedProduct& problem, const Device& device);

// Constructing one offers a CUTLASS kernel to the cards of exactly one compute capability. Each file in
// csrc/cuda/cutlass does that when it is loaded, so a build has whichever files it compiled.
struct CutlassEntry {
  using Run = void (*)(const Operands&, const Device&);
  CutlassEntry(int capability, Library kernel, Run run);
};

// Those that the device has, whether or not they have passed their check.
LibrarySet library_kernels(const Device& device);
void run_cutlass(const Operands& operands, const Device& device);

}  // namespace qk::cuda
