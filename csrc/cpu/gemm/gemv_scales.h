// The scales and zero points of the kLanes weight rows that a gemv reads together.
#pragma once

#include "cpu/gemm/gemv.h"
#include "cpu/gemm/scaling_last.h"

namespace qk::cpu {
namespace {

// A worker's entries are kLanes rows of multipliers and then, if there are any, of zero points. Each row has
// one for each block, and then a vector of zeros.
class StreamScales {
 public:
  StreamScales(const Quantized& w, int64_t capacity, int64_t workers, Arena& arena)
      : w_(w),
        stride_(round_up(capacity, kLanes)),
        entries_(arena.take<float>(workers, (1 + w.layout.has_zero_point) * zero_points())) {}

  const float* operator[](int64_t worker) const { return entries_[worker]; }
  int64_t stride() const { return stride_; }
  // How far past its multiplier a zero point is.
  int64_t zero_points() const { return kLanes * stride_; }

  __attribute__((noinline)) void read_multipliers(int64_t worker, const StreamRows& rows,
                                                  float factor) const {
    with_multipliers(w_, factor, [&](int64_t size, auto convert) __attribute__((always_inline)) {
      read(rows, w_.scale, size, entries_[worker], convert);
    });
  }

  template <class Convert>
  QK_INLINE void read_zero_points(int64_t worker, const StreamRows& rows, Convert convert) const {
    read(rows, w_.zero_point, 1, entries_[worker] + zero_points(), convert);
  }

  // From one entry for each block to the span's own.
  void spread_rows(int64_t worker, const Span& span, bool with_zero_points) const {
    for (int r = 0; r < (1 + with_zero_points) * kLanes; ++r) {
      spread(span, entries_[worker] + r * stride_);
      store(entries_[worker] + r * stride_ + span.entries(), F{});
    }
  }

 private:
  template <class Convert>
  QK_INLINE void read(const StreamRows& given, const void* stored, int64_t size, float* out,
                      Convert convert) const {
    const StreamRows rows{given.first, given.step, given.count};  // Or each store would reload them.
    const Layout& layout = w_.layout;
    const int64_t blocks = layout.col_blocks, total = layout.blocks(), stride = stride_,
                  bytes = blocks * size;
    // The usual case takes the rows side by side, so that their cache misses overlap.
    if (layout.block_rows == 1 && rows.count == kLanes && (rows[kLanes - 1] + 1) * blocks + kLanes <= total) {
      const uint8_t* const first = offset(stored, rows.first * bytes);
      const int64_t ahead = (rows.step == 1 ? kLanes : 1) * bytes + 64;  // The next call's rows.
      for (int64_t b = 0; b < blocks; b += kLanes) {
        const uint8_t* from = first + b * size;
        float* to = out + b;
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r, advance(from, rows.step * bytes), advance(to, stride)) {
          prefetch_near(from, ahead);
          store(to, convert(from));
        }
      }
    } else {
      for (int r = 0; r < kLanes; ++r) {
        const int64_t first = first_scale(layout, rows[r]);
        for (int64_t b = 0; b < blocks; b += kLanes)
          store(out + r * stride + b, load_entries(stored, size, first + b, total, convert));
      }
    }
    out += blocks;
    QK_UNROLL
    for (int r = 0; r < kLanes; ++r, advance(out, stride)) store(out, F{});
  }

  const Quantized& w_;
  const int64_t stride_;
  const PerWorker<float> entries_;
};

}  // namespace
}  // namespace qk::cpu
