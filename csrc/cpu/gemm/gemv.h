// What the gemv kernels share. They are the products for a few rows of x, and all their time goes on
// streaming the weight once.
//
// Lanes run along k, and kLanes weight rows are read together, straight from their codes. Those rows are far
// apart: a worker cuts its range into kLanes runs and walks them side by side. One core of an Ice Lake Xeon
// reads 15 GB/s from sixteen such streams, and 11 GB/s from one, however it prefetches. A Zen 5 is the
// other way round, so a product may ask for rows in order.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/pack.h"
#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

// Beyond this, the gemm wins in spite of its unused lanes.
constexpr int kMostGemvRows = std::min(kLanes, 12);

// The next weight row of each stream. Streams from `count` on have run off the weight's end, and repeat the
// last row before it.
struct StreamRows {
  int64_t first, step, count;

  int64_t operator[](int64_t stream) const { return first + std::min(stream, count - 1) * step; }
};

// Rows of x are taken four, two or one at a time. Three take a fourth of zeros.
QK_INLINE int64_t padded_rows(int64_t m) { return m % 4 == 3 ? m + 1 : m; }

// Calls `use(row, count)` over them, with `count` a constant.
template <class Use>
QK_INLINE void for_each_row_group(int64_t m, Use use) {
  int64_t row = 0;
  for (; m - row > 2; row += 4) use(row, std::integral_constant<int, 4>{});
  if (m - row == 2) use(row, std::integral_constant<int, 2>{});
  if (m - row == 1) use(row, std::integral_constant<int, 1>{});
}

template <class V, int kM, int kR>
QK_INLINE void keep_sums(const V (&sums)[kM][kR], int first_stream, V (*lanes)[kLanes]) {
  QK_UNROLL
  for (int i = 0; i < kM * kR; ++i) lanes[i / kR][first_stream + i % kR] = sums[i / kR][i % kR];
}

// For weights that the cache cannot keep until they are read again, `past_cache` leaves it what it holds.
// That is mostly Python and torch, which then run a step of a small model in half the time.
QK_INLINE void prefetch_weights(bool past_cache, const void* base, int64_t bytes) {
  if (!past_cache) return prefetch(base, bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(address(base) + bytes), 0, 0);
}

enum class RowOrder { far_apart, in_order };

// The portable path does not wait on memory. It takes the other order, so that every host tests both.
QK_INLINE RowOrder preferred_order(bool with_scales) {
  return prefers_one_stream(with_scales) != (kIsa == Isa::scalar) ? RowOrder::in_order : RowOrder::far_apart;
}

class GemvRows {
 public:
  GemvRows(const Product& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        groups_(ceil_div(p.n, kLanes)),
        workers_(workers_for(device, p.n * p.k * p.m / 2, groups_)),
        longest_run_(std::min(groups_, ceil_div(kLongestRange, kLanes * p.w.layout.row_bytes))),
        sums_(arena.take<uint32_t>(workers_, p.m * longest_run_ * kLanes)) {}

  int64_t workers() const { return workers_; }

  bool reads_past_cache() const {
    return should_bypass_cache(std::max(p_.weight_traffic, p_.n * p_.w.layout.row_bytes), device_.threads);
  }

  // `multiply(worker, rows, sums)` sets lane r of sums[i] to row i of x times weight row rows[r], as Epilogue
  // takes it. Lanes from rows.count on never reach the output.
  template <class Multiply>
  void run(RowOrder order, const float* x_multipliers, Multiply multiply) const {
    const int64_t grain = ceil_div(kShortestRange, kLanes * p_.w.layout.row_bytes);
    const auto walk = [&](int64_t worker, int64_t begin, int64_t run) __attribute__((noinline)) {
      uint32_t* const kept = sums_[worker];
      U sums[kMostGemvRows];
      for (int64_t step = 0; step < run; ++step) {
        const int64_t first = begin * kLanes + step;
        const int64_t count = first + (kLanes - 1) * run < p_.n ? kLanes : ceil_div(p_.n - first, run);
        Epilogue::fetch(p_, (begin + step) * kLanes);
        multiply(worker, StreamRows{first, run, count}, sums);
        for (int64_t i = 0; i < p_.m && run > 1; ++i) {
          for (int r = 0; r < kLanes; ++r) kept[(i * kLanes + r) * run + step] = sums[i][r];
        }
      }
      for (int64_t step = 0; step < run; ++step) {
        for (int64_t i = 0; i < p_.m && run > 1; ++i) sums[i] = load<U>(kept + (i * run + step) * kLanes);
        Epilogue(p_, (begin + step) * kLanes).write(0, p_.m, sums, x_multipliers, U{});
      }
    };
    const int64_t row_bytes = p_.w.layout.row_bytes, longest = order == RowOrder::in_order ? 1 : longest_run_;
    parallel_for(device_, workers_, groups_, grain, [&](int64_t worker, int64_t begin, int64_t end) {
      for (int64_t run; begin < end; begin += run) {
        run = std::min(longest, end - begin);
        // Streams a whole number of pages apart compete for the same sets of the cache, which costs a tenth.
        if (run > 8 && run * row_bytes % 4096 == 0 && row_bytes % 4096 != 0) --run;
        walk(worker, begin, run);
      }
    });
  }

 private:
  // In bytes. Starting the streams takes as long as reading an eighth of this.
  static constexpr int64_t kShortestRange = 256 << 10;
  static constexpr int64_t kLongestRange = 4 << 20;  // It bounds the scratch.

  const Product& p_;
  const Device& device_;
  const int64_t groups_, workers_, longest_run_;
  const PerWorker<uint32_t> sums_;
};

}  // namespace
}  // namespace qk::cpu
