// Chooses the kernel for a product.
#pragma once

#include "cpu/thin_float.h"
#include "cpu/thin_int8.h"
#include "cpu/tiled_product.h"

namespace qk::cpu {
namespace {

class ProductPlan {
 public:
  ProductPlan(const Product& p, const Device& device, Arena& arena) {
    if (p.k > 0 && p.m <= kMostThinRows) {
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
  std::optional<ThinInt8Product> thin_exact_;
  std::optional<ThinFloatProduct> thin_float_;
  std::optional<TiledProduct<true>> exact_;
  std::optional<TiledProduct<false>> float_;
};

ProductPlan plan(const Product& problem, const Device& device, Arena& arena) {
  return {problem, device, arena};
}

}  // namespace
}  // namespace qk::cpu
