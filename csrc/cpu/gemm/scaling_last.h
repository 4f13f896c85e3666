// What lets a kernel sum codes first and scale the sum, and still agree with the dequantized operands.
//
// Scaling last must not change which products underflow or saturate. So scales are read too large by a power
// of two, which keeps products normal, and which makes Inf of any scale under which a code might saturate. A
// sum that is then not finite is found again the plain way, from values decoded as dequantize would.
#pragma once

#include "cpu/gemm/pack.h"

namespace qk::cpu {
namespace {

constexpr float kScalePrescale = 0x1p16f;

// Calls `use(size, convert)`, where `convert(p)` makes the multipliers, times `factor`, of the kLanes scales
// at p, of `size` bytes each. One that is too small to scale last by becomes NaN.
template <class Use>
QK_INLINE void with_multipliers(const Quantized& q, float factor, Use use) {
  // Below this, dequantize may round code × scale to a subnormal. Under an e8m0 scale that is still exact.
  constexpr float kLeastScale = 0x1p-100f;
  const Layout& layout = q.layout;
  const ScaleType& type = layout.scale;
  const auto checked = [factor](F scale) {
    return U(magnitude_bits(scale)) - 1 < bits_of(kLeastScale) - 1u ? nan_of<F>() : scale * factor;
  };
  float global = type.is_two_level() ? *q.global_scale : 1.0f;
  if (std::abs(global) < kLeastScale) global = nan_of<float>();
  if (type.is_fp32()) {
    use(4, [&](const uint8_t* p) { return checked(load<F>(p)); });
  } else if (type == kFp16Scale) {
    use(2, [factor](const uint8_t* p) { return load_half(p) * factor; });
  } else if (type.is_power_of_two()) {
    factor *= e8m0_code_unit(layout.element);
    use(1, [factor](const uint8_t* p) { return F(e8m0_power(load_u8(p))) * factor; });
  } else if (type.code == kE4m3) {
    factor *= E4m3Decoder::kFactor * global;
    use(1, [factor](const uint8_t* p) { return load_e4m3(p) * factor; });
  } else {
    use(type.bytes(), [&](const uint8_t* p) {
      return checked(multiplier<F>(load_stored(p, type.bytes()), layout, global));
    });
  }
}

// The index of a row's first scale.
QK_INLINE int64_t first_scale(const Layout& layout, int64_t row) {
  return (layout.block_rows == 1 ? row : row / layout.block_rows) * layout.col_blocks;
}

// One row's multipliers as with_multipliers makes them, and arbitrary ones to the end of a vector.
void read_row_multipliers(const Quantized& q, int64_t row, float factor, float* out) {
  const int64_t first = first_scale(q.layout, row), count = q.layout.col_blocks, total = q.layout.blocks();
  const void* const scales = q.scale;
  with_multipliers(q, factor, [&](int64_t size, auto convert) __attribute__((always_inline)) {
    for (int64_t b = 0; b < count; b += kLanes)
      store(out + b, load_entries(scales, size, first + b, total, convert));
  });
}

QK_INLINE bool is_finite(uint32_t bits) { return (bits & kMagnitudeMask) < kInfBits; }

// The plain way.
class PlainSums {
 public:
  PlainSums(const Product& p, int64_t workers, Arena& arena)
      : p_(p),
        w_(arena.take<float>(workers, p.k)),
        x_(arena.take<float>(workers, p.k)),
        w_scales_(p.w.layout, p.k, workers, arena),
        x_scales_(FloatRows::scale_buffers(p, p.k, workers, arena)),
        reader_(p.w) {}

  const Reader& reader() const { return reader_; }

  const float* weights(int64_t worker, int64_t row) const {
    reader_.read(row, Span(p_.w.layout, 0, p_.k), kFloatMax, w_scales_[worker], w_[worker],
                 p_.w.layout.row_bytes);
    return w_[worker];
  }

  // Four sums hide the latency of an add.
  QK_INLINE float dot(const float* a, const float* b) const {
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

  // Lane r of sums[i] is row `first + i` of x times weight row rows[r]; those that are not
  // finite are replaced.
  template <class Rows>
  QK_INLINE void mend(int64_t worker, int64_t first, int64_t count, const Rows& rows, U* sums) const {
    I top{};
    for (int64_t i = 0; i < count; ++i) top = max_of(top, magnitude_bits(F(sums[i])));
    if (reduce<Max>(top) < kInfBits) return;
    for (int r = 0; r < rows.count; ++r) mend_lane(worker, first, count, rows[r], r, sums);
  }

 private:
  __attribute__((noinline)) void mend_lane(int64_t worker, int64_t first, int64_t count, int64_t row,
                                           int lane, U* sums) const {
    const FloatRows x(p_);
    const float* decoded = nullptr;
    for (int64_t i = 0; i < count; ++i) {
      if (is_finite(sums[i][lane])) continue;
      if (!decoded) decoded = weights(worker, row);
      x.read(first + i, 0, p_.k, x_scales_[worker], x_[worker]);
      sums[i][lane] = bits_of(dot(decoded, x_[worker]));
    }
  }

  const Product& p_;
  const PerWorker<float> w_, x_;
  const ScaleBuffers w_scales_, x_scales_;
  const Reader reader_;
};

}  // namespace
}  // namespace qk::cpu
