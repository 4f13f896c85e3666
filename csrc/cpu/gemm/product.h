// Chooses the kernel for a product.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/gemv_float.h"
#include "cpu/gemm/gemv_int8.h"

namespace qk::cpu {
namespace {

class ProductPlan {
 public:
  ProductPlan(const Product& p, const Device& device, Arena& arena) {
    if (p.k > 0 && p.m <= kMostGemvRows) {
      is_exact_int8(p) ? void(thin_exact_.emplace(p, device, arena))
                       : void(thin_float_.emplace(p, device, arena));
    } else {
      is_exact_int8(p) ? void(exact_.emplace(p, device, arena)) : void(float_.emplace(p, device, arena));
    }
  }

  void run() const {
    if (thin_exact_) thin_exact_->run();
    if (thin_float_) thin_float_->run();
    if (exact_) exact_->run();
    if (float_) float_->run();
  }

 private:
  std::optional<Int8Gemv> thin_exact_;
  std::optional<FloatGemv> thin_float_;
  std::optional<Gemm<true>> exact_;
  std::optional<Gemm<false>> float_;
};

ProductPlan plan(const Product& problem, const Device& device, Arena& arena) {
  return {problem, device, arena};
}

}  // namespace
}  // namespace qk::cpu
