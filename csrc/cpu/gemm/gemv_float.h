// The gemv in fp32, for any operands.
//
// The quick way sums code × x over part of a block and scales that sum, which saves a multiply for each
// weight. The plain way decodes a weight row as dequantize would. It takes the rows and formats that the
// quick way cannot, and any sum that the quick way leaves as Inf or NaN.
#pragma once

#include "cpu/gemm/gemv.h"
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
        multiplier_stride_(round_up(scale_capacity(p.w.layout, words_), kLanes)),
        x_(arena.take<float>(padded_rows(p.m) * words_)),
        chunked_x_(arena.take<float>(padded_rows(p.m) * words_)),
        x_scales_(FloatRows::scale_buffers(p, p.k, 1, arena)),
        entries_(arena.take<float>(streams_.workers(), (1 + p.w.layout.has_zero_point) * zero_points())),
        decoded_(arena.take<float>(streams_.workers(), words_)) {}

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
    w.with_decoder(
        [&](auto decoder) { with_chunk(decoder, shape, [&](const auto& chunk) { run(w, chunk); }); });
  }

 private:
  static constexpr int64_t kLongestChunk = 8 * kLanes;

  // Scaling last must not change which products underflow or saturate. Prescaled by these, no code × x is
  // subnormal, and a scale under which some code might saturate becomes Inf.
  static constexpr float kXPrescale = 0x1p40f, kScalePrescale = 0x1p16f;
  // Below this, dequantize may round code × scale to a subnormal. Under an e8m0 scale that is still exact.
  static constexpr float kLeastScale = 0x1p-100f;

  // Where they start among a worker's entries, which are kLanes rows of multipliers and then of zero points.
  int64_t zero_points() const { return kLanes * multiplier_stride_; }

  template <class Chunk>
  void run(const Reader& w, const Chunk& chunk) const {
    const int64_t quick_rows = count_quick_rows(chunk);
    const float factor = chunk.factor() * kScalePrescale;
    if (quick_rows > 0) arrange_x<Chunk>();
    streams_.run(RowOrder::far_apart, nullptr, [&](int64_t worker, const StreamRows& rows, U* sums) {
      StreamRows quick = rows;
      while (quick.count > 0 && quick[quick.count - 1] >= quick_rows) --quick.count;
      F lanes[kMostGemvRows][kLanes];
      if (quick.count > 0) {
        read_multipliers(quick, factor, entries_[worker]);
        if constexpr (Chunk::kTakesZeroPoints) {
          read_entries(quick, p_.w.zero_point, 1, entries_[worker] + zero_points(),
                       [](const uint8_t* p) { return load_zero_points(p) * Chunk::unit(0); });
        }
        for_each_row_group(p_.m, [&](int64_t row, auto m) {
          if constexpr (m() == 1 || !Chunk::kTakesOneRow)
            multiply<m()>(chunk, chunked_x_ + row * words_, quick, entries_[worker], lanes + row);
        });
      }
      if (!reduce_lanes(lanes, quick.count, rows.count, sums)) multiply_plainly(w, worker, rows, sums);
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
    if (!blocks_suit || (layout.scale.is_two_level() && std::abs(*p_.w.global_scale) < kLeastScale)) return 0;
    return p_.n + 1 -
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

  // Converts each row's stored scales or zero points, of `size` bytes, and follows them with zeros to the
  // last chunk's end.
  template <class Convert>
  QK_INLINE void read_entries(const StreamRows rows, const void* stored, int64_t size, float* out,
                              Convert convert) const {
    const Span span = span_;
    const int64_t block_rows = p_.w.layout.block_rows, total = p_.w.layout.blocks();
    const int64_t stride = multiplier_stride_, bytes = span.blocks * size;
    int64_t b = 0;
    // The usual case takes the rows side by side, so that their cache misses overlap.
    if (block_rows == 1 && rows.count == kLanes && (rows[kLanes - 1] + 1) * span.blocks + kLanes <= total) {
      const uint8_t* const first = offset(stored, rows.first * bytes);
      for (; b < span.blocks; b += kLanes) {
        const uint8_t* from = first + b * size;
        float* to = out + b;
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r, advance(from, rows.step * bytes), advance(to, stride)) {
          prefetch_near(from, bytes + 64);
          store(to, convert(from));
        }
      }
    }
    for (int r = 0; r < kLanes && b == 0; ++r) {
      const int64_t first = rows[r] / block_rows * span.blocks;
      for (int64_t i = 0; i < span.blocks; i += kLanes)
        store(out + r * stride + i, load_entries(stored, size, first + i, total, convert));
    }
    for (int r = 0; r < kLanes && !span.is_regular(); ++r) spread(span, out + r * stride);
    out += span.entries();
    QK_UNROLL
    for (int r = 0; r < kLanes; ++r, advance(out, stride)) store(out, F{});
  }

  // Each row's multipliers times `factor`, with NaN for one that is too small.
  __attribute__((noinline)) void read_multipliers(const StreamRows rows, float factor, float* out) const {
    const Layout& layout = p_.w.layout;
    const auto read = [&](int64_t size, auto convert) __attribute__((always_inline)) {
      read_entries(rows, p_.w.scale, size, out, convert);
    };
    const auto checked = [factor](F scale) {
      return U(magnitude_bits(scale)) - 1 < bits_of(kLeastScale) - 1u ? nan_of<F>() : scale * factor;
    };
    const ScaleType& type = layout.scale;
    const float global = type.is_two_level() ? *p_.w.global_scale : 1.0f;
    if (type.is_fp32()) {
      read(4, [&](const uint8_t* p) { return checked(load<F>(p)); });
    } else if (type == kFp16Scale) {
      read(2, [factor](const uint8_t* p) { return load_half(p) * factor; });
    } else if (type.is_power_of_two()) {
      factor *= e8m0_code_unit(layout.element);
      read(1, [factor](const uint8_t* p) { return F(e8m0_power(load_u8(p))) * factor; });
    } else if (type.code == kE4m3) {
      factor *= E4m3Decoder::kFactor * global;
      read(1, [factor](const uint8_t* p) { return load_e4m3(p) * factor; });
    } else {
      read(type.bytes(), [&](const uint8_t* p) {
        return checked(multiplier<F>(load_stored(p, type.bytes()), layout, global));
      });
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
                               rows.count - first, multipliers + first * multiplier_stride_,
                               multiplier_stride_, zero_points(), span_.shift(),
                               stored_zero_points(rows[first]), rows.step * span_.blocks},
                     sums);
      }
      keep_sums(sums, first, lanes);
    }
  }

  // Replaces the sums that are not finite.
  __attribute__((noinline)) void multiply_plainly(const Reader& w, int64_t worker, const StreamRows& rows,
                                                  U* sums) const {
    float* weights = decoded_[worker];
    const SpanScales scales{entries_[worker], w.q.zero_point ? entries_[worker] + zero_points() : nullptr};
    for (int r = 0; r < rows.count; ++r) {
      bool is_decoded = false;
      for (int64_t i = 0; i < p_.m; ++i) {
        if ((sums[i][r] & kMagnitudeMask) < kInfBits) continue;
        if (!std::exchange(is_decoded, true))
          w.read(rows[r], span_, kFloatMax, scales, weights, p_.w.layout.row_bytes);
        sums[i][r] = bits_of(dot_product(weights, x_ + i * words_));
      }
    }
  }

  // Four sums hide the latency of an add.
  QK_INLINE float dot_product(const float* a, const float* b) const {
    F sums[4] = {};
    const auto add = [&](int j, int64_t col) {
      sums[j] = multiply_add(load<F>(a + col), load<F>(b + col), sums[j]);
    };
    int64_t col = 0;
    for (; col + 4 * kLanes <= p_.k; col += 4 * kLanes) {
      QK_UNROLL
      for (int j = 0; j < 4; ++j) add(j, col + j * kLanes);
    }
    for (; col < p_.k; col += kLanes) add(0, col);
    return reduce<Sum>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  const Product& p_;
  const GemvRows streams_;
  const Span span_;
  const int64_t words_, multiplier_stride_;
  float *x_, *chunked_x_;
  const ScaleBuffers x_scales_;
  const PerWorker<float> entries_, decoded_;
};

}  // namespace
}  // namespace qk::cpu
