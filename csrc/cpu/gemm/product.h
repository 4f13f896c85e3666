// Chooses the kernel for a product, by its operands' types and its number of rows.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/gemv_float.h"
#include "cpu/gemm/gemv_int8.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {
namespace {

// One bit each, so that a kernel can take several.
enum OperandType : uint32_t {
  kDense = 1,     // fp32, fp16 or bf16.
  kInt8Rows = 2,  // See has_int8_rows().
  kOtherCodes = 4,
  kAnyOperand = kDense | kInt8Rows | kOtherCodes,
};

QK_INLINE OperandType type_of(const Quantized& q) {
  return has_int8_rows(q.layout) ? kInt8Rows : kOtherCodes;
}

struct ProductKernel {
  OperandType x, w;
  bool is_gemv;  // For up to kMostGemvRows rows of x, which are not empty.
  Kernel<Product> kernel;
};

// The first row that fits is taken, and the last fits everything.
constexpr ProductKernel kProductKernels[] = {
    {kInt8Rows, kInt8Rows, true, kPlanned<Product, Int8Gemv>},
    {kInt8Rows, kInt8Rows, false, kPlanned<Product, Gemm<true>>},
    {kAnyOperand, kAnyOperand, true, kPlanned<Product, FloatGemv>},
    {kAnyOperand, kAnyOperand, false, kPlanned<Product, Gemm<false>>},
};

const Kernel<Product>& product_kernel(const Product& p) {
  const OperandType x = p.x_is_quantized ? type_of(p.x) : kDense, w = type_of(p.w);
  const bool suits_gemv = p.k > 0 && p.m <= kMostGemvRows;
  const ProductKernel* row = kProductKernels;
  while (!((row->x & x) && (row->w & w) && (suits_gemv || !row->is_gemv))) ++row;
  return row->kernel;
}

int64_t measure_product(const Product& p, const Device& device) {
  return product_kernel(p).scratch_bytes(p, device);
}

void run_product(const Product& p, const Device& device, void* scratch) {
  product_kernel(p).run(p, device, scratch);
}

}  // namespace
}  // namespace qk::cpu
