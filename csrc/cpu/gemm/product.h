// Chooses the kernel for a product, by its operands' types and its number of rows.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/gemm_blocks.h"
#include "cpu/gemm/gemv_blocks.h"
#include "cpu/gemm/gemv_float.h"
#include "cpu/gemm/gemv_int8.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {
namespace {

QK_INLINE bool has_few_rows(const Product& p) { return p.k > 0 && p.m <= kMostGemvRows; }

struct ProductKernel {
  bool (*takes)(const Product&);
  Kernel<Product> kernel;
};

// The first row that takes a product gets it.
constexpr ProductKernel kProductKernels[] = {
    {[](const Product& p) { return is_exact_int8(p) && has_few_rows(p); }, kPlanned<Product, Int8Gemv>},
    {[](const Product& p) { return is_exact_int8(p); }, kPlanned<Product, Gemm<true>>},
    {BlockGemv::takes, kPlanned<Product, BlockGemv>},
    {BlockGemm::takes, kPlanned<Product, BlockGemm>},
    {[](const Product& p) { return has_few_rows(p); }, kPlanned<Product, FloatGemv>},
    {[](const Product&) { return true; }, kPlanned<Product, Gemm<false>>},
};

const Kernel<Product>& product_kernel(const Product& p) {
  const ProductKernel* row = kProductKernels;
  while (!row->takes(p)) ++row;
  return row->kernel;
}

constexpr Kernel<Product> kAnyProduct = kChosen<Product, product_kernel>;

}  // namespace
}  // namespace qk::cpu
