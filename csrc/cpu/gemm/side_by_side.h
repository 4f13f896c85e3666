// Several products in one parallel region: a token's experts, or the layers that read one input.
//
// The products are laid end to end in ticks of about equal work, and each worker multiplies its range of
// them on its own thread. A product with one row is cut between columns wherever a range ends. One with more
// stays whole, unless it is so large a share that it is better run first by all the workers together.
#pragma once

#include "cpu/gemm/product.h"

namespace qk::cpu {
namespace {

// `products.for_each(use)` calls `use(product)` for each in turn.
template <class Products>
class SideBySide {
 public:
  SideBySide(const Products& products, const Device& device, Arena& arena)
      : products_(products), device_(device), alone_{1, device.parallel, device.isa} {
    int64_t all = 0, k = 0;
    products.for_each([&](const Product& p) { all += ticks_of(p), k = std::max(k, p.k); });
    workers_ = workers_for(device, static_cast<int64_t>(std::min(1e18, 0.5 * all * kCols * k)), all);
    most_ticks_ = all / (4 * workers_);
    grain_ = ceil_div(kShortestRange, kCols * std::max<int64_t>(k, 1));
    int64_t shared = 0, own = 0;
    products.for_each([&](const Product& p) {
      if (takes_all_workers(p)) return void(shared = std::max(shared, kAnyProduct.scratch_bytes(p, device)));
      own = std::max(own, kAnyProduct.scratch_bytes(p, alone_));
      ticks_ += ticks_of(p);
    });
    shared_ = arena.take<uint8_t>(shared);
    own_ = arena.take<uint8_t>(workers_, own);
  }

  void run() const {
    products_.for_each([&](const Product& p) {
      if (takes_all_workers(p)) kAnyProduct.run(p, device_, shared_);
    });
    if (ticks_ == 0) return;
    parallel_for(device_, workers_, ticks_, grain_, [&](int64_t worker, int64_t begin, int64_t end) {
      products_.for_each([&](const Product& p) {
        if (takes_all_workers(p)) return;
        const int64_t first = column_at(p, begin), last = column_at(p, end);
        if (first < last) kAnyProduct.run(columns(p, first, last), alone_, own_[worker]);
        begin -= ticks_of(p), end -= ticks_of(p);
      });
    });
  }

 private:
  static constexpr int64_t kCols = 16;                  // In a tick, for one row.
  static constexpr int64_t kShortestRange = 256 << 10;  // Weights. Each range arranges x again.

  // A few rows cost little more than one, since they share the reading of the weight.
  static int64_t ticks_of(const Product& p) { return ceil_div(p.n, kCols) * ceil_div(p.m, 4); }

  bool takes_all_workers(const Product& p) const { return p.m > 1 && ticks_of(p) > most_ticks_; }

  // The first column that the ticks before this one leave.
  static int64_t column_at(const Product& p, int64_t tick) {
    if (tick <= 0) return 0;
    const Layout& w = p.w.layout;
    const int64_t unit = w.row_blocks == 1 ? kCols : std::lcm(kCols, w.block_rows);
    return p.m > 1 ? p.n : std::min(p.n, round_up(tick * kCols, unit));
  }

  // The weight keeps its later rows, so that kernels treat the ends of its rows as they would in the whole.
  static Product columns(Product p, int64_t first, int64_t end) {
    Layout& w = p.w.layout;
    const int64_t bands = first / w.block_rows, blocks = bands * w.col_blocks;
    p.weight_traffic = std::max(p.weight_traffic, p.n * w.row_bytes);
    p.n = end - first;
    p.w.data += first * w.row_bytes;
    p.w.scale = offset(p.w.scale, blocks * w.scale.bytes());
    if (p.w.zero_point) p.w.zero_point += blocks;
    w.rows -= first, w.row_blocks -= bands;
    if (p.bias.data) p.bias.data = offset(p.bias.data, first * size_of(p.bias.dtype));
    p.out = offset(p.out, first * size_of(p.out_dtype));
    return p;
  }

  const Products& products_;
  const Device &device_, alone_;
  int64_t workers_, most_ticks_, grain_, ticks_ = 0;
  uint8_t* shared_;
  PerWorker<uint8_t> own_;
};

}  // namespace
}  // namespace qk::cpu
