// The gemv in fp32, for any operands.
//
// The quick way sums code × x over part of a block and scales that sum, which saves a multiply for each
// weight. The plain way decodes a weight row as dequantize would. It takes the rows and formats that the
// quick way cannot, and any sum that the quick way leaves as Inf or NaN.
#pragma once

#include "cpu/gemm/gemv.h"
#include "cpu/gemm/gemv_scales.h"
#include "cpu/gemm/microkernels/dot.h"

namespace qk::cpu {
namespace {

class FloatGemv {
 public:
  FloatGemv(const Product& p, const Device& device, Arena& arena)
      : p_(p),
        streams_(p, device, arena),
        span_(p.w.layout, 0, p.k),
        words_(round_up(p.k, kLongestChunk)),
        x_(arena.take<float>(padded_rows(p.m) * words_)),
        chunked_x_(arena.take<float>(padded_rows(p.m) * words_)),
        x_scales_(FloatRows::scale_buffers(p, p.k, 1, arena)),
        scales_(p.w, scale_capacity(p.w.layout, words_), streams_.workers(), arena),
        plain_(p, streams_.workers(), arena) {}

  void run() const {
    const FloatRows x(p_);
    for (int64_t i = 0; i < p_.m; ++i) {
      memset(x_ + (i + 1) * words_ - kLongestChunk, 0, kLongestChunk * sizeof(float));
      x.read(i, 0, p_.k, x_scales_[0], x_ + i * words_);
    }
    memset(x_ + p_.m * words_, 0, (padded_rows(p_.m) - p_.m) * words_ * sizeof(float));
    const Reader w(p_.w);
    const GemvShape shape{span_, p_.w.layout.element.kind == ElementKind::integer, p_.w.layout.has_zero_point,
                          p_.w.layout.block_rows, p_.m};
    w.with_decoder([&](auto decoder) { with_chunk(decoder, shape, [&](const auto& chunk) { run(chunk); }); });
  }

 private:
  static constexpr int64_t kLongestChunk = 8 * kLanes;

  // Prescaled by this, no code × x is subnormal.
  static constexpr float kXPrescale = 0x1p40f;

  template <class Chunk>
  void run(const Chunk& chunk) const {
    const int64_t quick_rows = count_quick_rows(chunk);
    const float factor = chunk.factor() * kScalePrescale;
    if (quick_rows > 0) arrange_x<Chunk>();
    streams_.run(RowOrder::far_apart, nullptr, [&](int64_t worker, const StreamRows& rows, U* sums) {
      StreamRows quick = rows;
      while (quick.count > 0 && quick[quick.count - 1] >= quick_rows) --quick.count;
      F lanes[kMostGemvRows][kLanes];
      if (quick.count > 0) {
        scales_.read_multipliers(worker, quick, factor);
        if constexpr (Chunk::kTakesZeroPoints) {
          scales_.read_zero_points(worker, quick,
                                   [](const uint8_t* p) { return load_zero_points(p) * Chunk::unit(0); });
        }
        if (!span_.is_regular()) scales_.spread_rows(worker, span_, Chunk::kTakesZeroPoints);
        for_each_row_group(p_.m, [&](int64_t row, auto m) {
          if constexpr (m() == 1 || !Chunk::kTakesOneRow)
            multiply<m()>(chunk, chunked_x_ + row * words_, quick, scales_[worker], lanes + row);
        });
      }
      if (!reduce_lanes(lanes, quick.count, rows.count, sums)) multiply_plainly(worker, rows, sums);
    });
  }

  // Streams from `quick` on get NaN. Returns whether the first `count` are finite for every row of x.
  bool reduce_lanes(const F (*lanes)[kLanes], int32_t quick, int64_t count, U* sums) const {
    I top{};
    for (int64_t i = 0; i < p_.m; ++i) {
      const F sum = quick > 0 ? reduce_each<Sum>(lanes[i]) * (1 / (kXPrescale * kScalePrescale)) : F{};
      sums[i] = U(lane_numbers() < quick ? sum : nan_of<F>());
      top = max_of(top, magnitude_bits(first_lanes(F(sums[i]), count)));
    }
    return reduce<Max>(top) < kInfBits;
  }

  // The quick way takes the rows before this one. A row's last chunk may run into the next row, against zeros
  // in x, but not off the weight's end.
  template <class Chunk>
  int64_t count_quick_rows(const Chunk& chunk) const {
    constexpr int64_t kCols = Chunk::kParts * kLanes;
    const Layout& layout = p_.w.layout;
    const bool blocks_suit =
        !span_.is_ragged() && span_.has_blocks_of(Chunk::kLeastBlock) && kCols >> span_.shift() <= kLanes;
    if (!blocks_suit) return 0;
    return layout.rows + 1 -
           ceil_div(packed_bytes(round_up(p_.k, kCols), chunk.bits) + Chunk::kSlack, layout.row_bytes);
  }

  // In the chunks' order, and prescaled.
  template <class Chunk>
  void arrange_x() const {
    constexpr int kCols = Chunk::kParts * kLanes;
    for (int64_t col = 0; col < padded_rows(p_.m) * words_; col += kCols) {
      const float* __restrict from = x_ + col;
      float* __restrict to = chunked_x_ + col;
      for (int lane = 0; lane < kLanes; ++lane) {
        QK_UNROLL
        for (int part = 0; part < Chunk::kParts; ++part)
          to[part * kLanes + lane] = from[Chunk::column(part, lane)] * (kXPrescale / Chunk::unit(part));
      }
    }
  }

  const int8_t* stored_zero_points(int64_t row) const {
    return p_.w.zero_point && p_.w.layout.block_rows == 1 ? p_.w.zero_point + row * span_.blocks : nullptr;
  }

  // Sets lanes[i][r] to lane sums of row i of kM rows of x, times weight row rows[r].
  template <int kM, class Chunk>
  __attribute__((noinline)) void multiply(const Chunk chunk, const float* x, const StreamRows rows,
                                          const float* multipliers, F (*lanes)[kLanes]) const {
    constexpr int kR = kRowsAtOnce<Chunk, kM>;
    const int64_t row_bytes = p_.w.layout.row_bytes;
    for (int first = 0; first < kLanes; first += kR) {
      F sums[kM][kR] = {};
      if (first < rows.count) {
        add_products(chunk,
                     ChunkRows{p_.k, x, words_, p_.w.data + rows[first] * row_bytes, rows.step * row_bytes,
                               rows.count - first, multipliers + first * scales_.stride(), scales_.stride(),
                               scales_.zero_points(), span_.shift(), stored_zero_points(rows[first]),
                               rows.step * span_.blocks},
                     sums);
      }
      keep_sums(sums, first, lanes);
    }
  }

  // Replaces the sums that are not finite.
  __attribute__((noinline)) void multiply_plainly(int64_t worker, const StreamRows& rows, U* sums) const {
    for (int r = 0; r < rows.count; ++r) {
      const float* weights = nullptr;
      for (int64_t i = 0; i < p_.m; ++i) {
        if (is_finite(sums[i][r])) continue;
        if (!weights) weights = plain_.weights(worker, rows[r]);
        sums[i][r] = bits_of(plain_.dot(weights, x_ + i * words_));
      }
    }
  }

  const Product& p_;
  const GemvRows streams_;
  const Span span_;
  const int64_t words_;
  float *x_, *chunked_x_;
  const ScaleBuffers x_scales_;
  const StreamScales scales_;
  const PlainSums plain_;
};

}  // namespace
}  // namespace qk::cpu
