// The exact int8 gemv. The weight takes `dot`'s bias, so that the compensation depends
// on x alone.
#pragma once

#include "cpu/gemm/gemv.h"

namespace qk::cpu {
namespace {

class Int8Gemv {
 public:
  Int8Gemv(const Product& p, const Device& device, Arena& arena)
      : p_(p),
        streams_(p, device, arena),
        words_(round_up(ceil_div(p.k, kDotDepth), kLanes)),
        x_(arena.take<uint32_t>(padded_rows(p.m) * words_)) {}

  void run() const {
    uint32_t compensation[kMostGemvRows];
    for (int64_t i = 0; i < p_.m; ++i) {
      read_int8_words(p_.x.data + i * p_.k, p_.k, 0, x_ + i * words_);
      compensation[i] = reduce<Sum>(bias_compensation(p_.x.data + i * p_.k, p_.k));
    }
    memset(x_ + p_.m * words_, 0, (padded_rows(p_.m) - p_.m) * words_ * 4);
    float x_multipliers[kLanes];
    store(x_multipliers, row_multipliers(p_.x, 0, p_.m));
    // With more rows of x, sharing their loads between weight rows is worth more than the order.
    const RowOrder order = p_.m == 1 ? preferred_order(false) : RowOrder::far_apart;
    const bool past_cache = p_.m == 1 && streams_.reads_past_cache();
    streams_.run(order, x_multipliers, [&](int64_t, const StreamRows& rows, U* sums) {
      U lanes[kMostGemvRows][kLanes];
      if (order == RowOrder::in_order) {
        multiply_in_order(rows, lanes[0]);
      } else if (past_cache) {
        multiply<1, true>(x_, rows, lanes);
      } else {
        for_each_row_group(p_.m,
                           [&](int64_t row, auto m) { multiply<m()>(x_ + row * words_, rows, lanes + row); });
      }
      for (int64_t i = 0; i < p_.m; ++i) sums[i] = reduce_each<Sum>(lanes[i]) - compensation[i];
    });
  }

 private:
  // Bytes prefetched, over all streams. The hardware's own prefetcher works further ahead.
  static constexpr int64_t kInFlight = 4096, kInFlightInOrder = 8192;

  // Sets lanes[i][r] to lane sums of row i of kM rows of x, times weight row rows[r].
  template <int kM, bool kPastCache = false>
  __attribute__((noinline)) void multiply(const uint32_t* x_rows, const StreamRows& rows,
                                          U (*lanes)[kLanes]) const {
    constexpr int kR = std::min(kLanes, kRegisters / 2 / kM);  // Their sums fill half the registers.
    const int64_t k = p_.k, words = words_;
    for (int first = 0; first < kLanes; first += kR) {
      const uint8_t* w[kR];
      QK_UNROLL
      for (int r = 0; r < kR; ++r) w[r] = p_.w.data + rows[first + r] * k;
      const int64_t direct = direct_codes(rows[first + kR - 1]);
      const uint32_t* x = x_rows;
      U sums[kM][kR] = {};
      const auto add = [&](int r, U codes) {
        QK_UNROLL
        for (int m = 0; m < kM; ++m) sums[m][r] = dot(sums[m][r], codes ^ kDotBias, load<U>(x + m * words));
      };
      int64_t i = 0;
      for (; i < direct; i += kDotBytes, x += kLanes) {
        QK_UNROLL
        for (int r = 0; r < kR; ++r) {
          prefetch_weights(kPastCache, w[r], i + kInFlight / kR);
          add(r, load_dot(w[r] + i));
        }
      }
      if (i < k) {
        QK_UNROLL
        for (int r = 0; r < kR; ++r) add(r, load_dot_some(w[r] + i, k - i));
      }
      keep_sums(sums, first, lanes);
    }
  }

  // As `multiply` for one row of x, but a weight row at a time.
  __attribute__((noinline)) void multiply_in_order(const StreamRows& rows, U* lanes) const {
    const int64_t k = p_.k;
    for (int r = 0; r < kLanes; ++r) {
      const uint8_t* w = p_.w.data + rows[r] * k;
      const uint32_t* x = x_;
      U sums[4] = {};  // Several, so that `dot` need not wait for its last result.
      int64_t i = 0;
      const auto add = [&](U& sum, U codes) {
        prefetch_near(w, i + kInFlightInOrder);
        sum = dot(sum, codes ^ kDotBias, load<U>(x));
        i += kDotBytes, x += kLanes;
      };
      while (i + 4 * kDotBytes <= k) {
        QK_UNROLL
        for (int j = 0; j < 4; ++j) add(sums[j], load_dot(w + i));
      }
      for (const int64_t direct = direct_codes(rows[r]); i < direct;) add(sums[0], load_dot(w + i));
      if (i < k) add(sums[1], load_dot_some(w + i, k - i));
      lanes[r] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }

  // How many codes of each row up to this one can be loaded as whole vectors. A row's last vector may run
  // into the next row, against zeros in x, but not off the weight's end.
  QK_INLINE int64_t direct_codes(int64_t row) const {
    const int64_t k = p_.k;
    return (p_.n - row) * k >= words_ * kDotDepth ? k : k / kDotBytes * kDotBytes;
  }

  const Product& p_;
  const GemvRows streams_;
  const int64_t words_;
  uint32_t* x_;
};

}  // namespace
}  // namespace qk::cpu
