// What the product kernels are given, and their launchers. product.cu ties them together.
#pragma once

#include "cuda/backend.h"
#include "cuda/common/divider.h"
#include "cuda/gemm/product_plan.h"

namespace qk::cuda {

#ifdef QK_WITH_CUTLASS
constexpr bool kWithCutlass = true;
#else
constexpr bool kWithCutlass = false;
#endif

Target target_of(const Device& device);

// Unlike BlockFinder's constructor, it takes an empty matrix, and the blank layout of a float x.
BlockFinder blocks_of(Layout layout);

// An operand as a kernel reads it: the caller's own, or its packed copy. Rows are aligned, and zero past k.
struct Operand {
  const uint8_t* data;
  int64_t rows;
  int64_t pitch;         // In bytes.
  const float* factors;  // Packed bf16 only: what each of the problem's rows is still to be multiplied by.
  BlockFinder blocks;    // Of the problem's operand, if that is quantized.
};

struct Operands {
  Product problem;
  Plan plan;
  Operand x, w;
};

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
};

void run_pack(const Pack& pack, const Device& device);
void run_gemv(const Operands& operands, const Device& device);
void run_gemm(const Operands& operands, const Device& device);
void run_gemm_decode(const Operands& operands, const Device& device);
void run_cutlass(const Operands& operands, const Device& device);

}  // namespace qk::cuda
