// The product for experts: each group that has rows is an ordinary product, and they run side by side.
#pragma once

#include "cpu/gemm/side_by_side.h"

namespace qk::cpu {
namespace {

class GroupedPlan {
 public:
  GroupedPlan(const GroupedProduct& problem, const Device& device, Arena& arena)
      : problem_(problem), x_(problem.all.x) {
    // A group may start in the middle of a block of x's rows, so each row gets a copy of its scales.
    if (problem.all.x_is_quantized && x_.layout.block_rows != 1) {
      x_.layout.block_rows = 1, x_.layout.row_blocks = x_.layout.rows;
      x_.scale = row_scales_ = arena.take<uint8_t>(x_.layout.blocks() * x_.layout.scale.bytes());
      if (x_.zero_point) x_.zero_point = row_zero_points_ = arena.take<int8_t>(x_.layout.blocks());
    }
    products_.emplace(*this, device, arena);
  }

  void run() const {
    const Product& all = problem_.all;
    if (row_scales_) copy_for_each_row(all.x.scale, x_.layout.scale.bytes(), row_scales_);
    if (row_zero_points_) copy_for_each_row(all.x.zero_point, 1, row_zero_points_);
    products_->run();
    const int64_t end = for_each([](const Product&) {});
    // In every float type, a value with all its bits set is NaN.
    const int64_t row_bytes = all.n * size_of(all.out_dtype), first = std::max<int64_t>(end, 0);
    memset(offset(all.out, first * row_bytes), end < 0 ? 0xFF : 0, (all.m - first) * row_bytes);
  }

  // Calls `use` with each product. Returns the end of the last group, or -1 if it stopped at a bad offset.
  template <class Use>
  int64_t for_each(Use use) const {
    int64_t first = 0;
    for (int64_t group = 0; group < problem_.groups; ++group) {
      const int64_t end = problem_.offsets[group];
      if (end < first || end > problem_.all.m) return -1;
      if (end > first) use(product_of(group, first, end - first));
      first = end;
    }
    return first;
  }

 private:
  Product product_of(int64_t group, int64_t first, int64_t rows) const {
    Product p = problem_.all;
    p.m = rows;
    p.w = p.w.matrix(group);
    if (p.bias.data) p.bias.data = offset(p.bias.data, group * p.n * size_of(p.bias.dtype));
    p.out = offset(p.out, first * p.n * size_of(p.out_dtype));
    if (!p.x_is_quantized) {
      p.x_dense.data = offset(p.x_dense.data, first * p.k * size_of(p.x_dense.dtype));
      return p;
    }
    const int64_t blocks = first * x_.layout.col_blocks;
    p.x = x_;
    p.x.layout.rows = p.x.layout.row_blocks = rows;
    p.x.data += first * x_.layout.row_bytes;
    p.x.scale = offset(x_.scale, blocks * x_.layout.scale.bytes());
    if (x_.zero_point) p.x.zero_point += blocks;
    return p;
  }

  void copy_for_each_row(const void* from, int64_t size, void* to) const {
    const Layout& layout = problem_.all.x.layout;
    const int64_t bytes = layout.col_blocks * size;
    for (int64_t row = 0; row < layout.rows && bytes > 0; ++row)
      memcpy(offset(to, row * bytes), offset(from, row / layout.block_rows * bytes), bytes);
  }

  const GroupedProduct& problem_;
  Quantized x_;
  uint8_t* row_scales_ = nullptr;
  int8_t* row_zero_points_ = nullptr;
  std::optional<SideBySide<GroupedPlan>> products_;
};

}  // namespace
}  // namespace qk::cpu
