// GPTQ's inner loop. Rows are independent, so each lane takes one, through all the columns.
#pragma once

#include "cpu/rounding/nearest.h"
#include "cpu/runtime/workers.h"
#include "cpu/simd/rows.h"
#include "problems/rounding.h"

namespace qk::cpu {
namespace {

class ColumnRounder {
 public:
  ColumnRounder(const ColumnRounding& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        strips_(ceil_div(p.rows, kStrip)),
        workers_(workers_for(device, p.rows * p.cols * 4, strips_)),
        errors_(arena.take<float>(workers_, p.cols * kStrip)) {}

  void run() const {
    with_nearest(p_.element, [&](auto nearest) {
      parallel_for(device_, workers_, strips_, 1, [&](int64_t worker, int64_t begin, int64_t end) {
        for (int64_t strip = begin; strip < end; ++strip) round(strip * kStrip, errors_[worker], nearest);
      });
    });
  }

 private:
  // Enough independent sums to hide a multiply-add's latency.
  static constexpr int kVectors = 8, kStrip = kVectors * kLanes;

  template <class Nearest>
  void round(int64_t first, float* errors, const Nearest nearest) const {
    const int64_t rows = std::min<int64_t>(kStrip, p_.rows - first);
    // The lanes past the last row compute on whatever these hold, and are never written out.
    float target[kStrip] = {}, base[kStrip] = {}, multiplier[kStrip] = {}, zero_point[kStrip] = {};
    float out[kStrip];
    for (int64_t i = 0; i < p_.cols; ++i) {
      const int64_t at = i * p_.rows + first;
      const auto read = [&](float* to, const float* from) {
        copy_up_to<sizeof(out)>(to, from + at, rows * sizeof(float));
      };
      read(target, p_.target), read(base, p_.base), read(multiplier, p_.multiplier);
      if (p_.zero_point) read(zero_point, p_.zero_point);
      F sums[kVectors];
      unrolled<kVectors>([&](auto v) { sums[v] = load<F>(target + v * kLanes); });
      for (int64_t j = 0; j < i; ++j) {
        const F coupling = splat<F>(p_.coupling[i * p_.cols + j]);
        unrolled<kVectors>([&](auto v) {
          sums[v] = multiply_add(coupling, load<F>(errors + j * kStrip + v * kLanes), sums[v]);
        });
      }
      unrolled<kVectors>([&](auto v) {
        const F scale = load<F>(multiplier + v * kLanes);
        const F value = nearest(sums[v] / scale, load<F>(zero_point + v * kLanes)) * scale;
        store(out + v * kLanes, value);
        store(errors + i * kStrip + v * kLanes, load<F>(base + v * kLanes) - value);
      });
      copy_up_to<sizeof(out)>(p_.out + at, out, rows * sizeof(float));
    }
  }

  const ColumnRounding& p_;
  const Device& device_;
  int64_t strips_, workers_;
  PerWorker<float> errors_;
};

}  // namespace
}  // namespace qk::cpu
