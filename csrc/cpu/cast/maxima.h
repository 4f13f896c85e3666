// The largest magnitude in each block of a span, or the two ends of its range.
#pragma once

#include "cpu/cast/scales.h"
#include "cpu/runtime/elementwise.h"

namespace qk::cpu {
namespace {

// Which magnitudes count. `above` and `below` zero are the range of formats/scale.h.
enum class Among { all, numbers, above, below };

// A value's magnitude_bits() if it counts. Otherwise it is not positive, and so raises no maximum.
template <Among kAmong, class V>
QK_INLINE Bits<V> magnitude(V value) {
  if constexpr (kAmong == Among::above) return bits_of(value);
  if constexpr (kAmong == Among::below) return bits_of(value) ^ kSignBit;
  const Bits<V> bits = magnitude_bits(value);
  if constexpr (kAmong == Among::numbers) return bits > kInfBits ? Bits<V>{} : bits;
  return bits;
}

// Lane by lane, over `vector(j)` for each j below `count`. Four chains hide the latency of a maximum.
template <class Op, class Vector>
QK_INLINE I greatest_of(int64_t count, Vector vector) {
  I tops[4] = {};
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) {
    QK_UNROLL
    for (int chain = 0; chain < 4; ++chain) tops[chain] = Op{}(tops[chain], vector(j + chain));
  }
  for (; j < count; ++j) tops[0] = Op{}(tops[0], vector(j));
  return Op{}(Op{}(tops[0], tops[1]), Op{}(tops[2], tops[3]));
}

// Over whole vectors.
template <Among kAmong>
QK_INLINE I lane_maxima(const float* x, int64_t count) {
  return greatest_of<Max>(ceil_div(count, kLanes),
                          [x](int64_t j) { return magnitude<kAmong>(load<F>(x + j * kLanes)); });
}

// Raises maxima[b] to the largest magnitude in block b of the span, whose values are in buffer `x`.
template <Among kAmong>
void raise_maxima(const float* x, const Span span, int32_t* maxima) {
  int64_t b = 0;
  if (span.block_cols == 1) {
    for (; b < span.count; b += kLanes)
      store(maxima + b, max_of(load<I>(maxima + b), magnitude<kAmong>(load<F>(x + b))));
    return;
  }
  if (span.is_ragged()) {
    for (; b < span.blocks; ++b) {
      const int64_t begin = span.start(b), end = span.start(b + 1), whole = (end - begin) / kLanes * kLanes;
      int32_t top = whole > 0 ? reduce<Max>(lane_maxima<kAmong>(x + begin, whole)) : 0;
      for (int64_t i = begin + whole; i < end; ++i) top = std::max(top, magnitude<kAmong>(x[i]));
      maxima[b] = std::max(maxima[b], top);
    }
    return;
  }
  for (; span.head == span.block_cols && (b + kLanes) * span.block_cols <= span.count; b += kLanes) {
    const float* group = x + b * span.block_cols;
    I lanes[kLanes] = {};
    for (int64_t i = 0; i < span.block_cols; i += kLanes) {
      const float* p = group + i;
      QK_UNROLL
      for (int j = 0; j < kLanes; ++j, advance(p, span.block_cols))
        lanes[j] = max_of(lanes[j], magnitude<kAmong>(load<F>(p)));
    }
    store(maxima + b, max_of(load<I>(maxima + b), reduce_each<Max>(lanes)));
  }
  for (; b < span.blocks; ++b) {
    const int64_t begin = span.start(b);
    maxima[b] = std::max(maxima[b], reduce<Max>(lane_maxima<kAmong>(x + begin, span.start(b + 1) - begin)));
  }
}

// ---- 16-bit values, which are not widened first: their magnitudes order as integers too

struct PairMax {
  QK_INLINE I operator()(I a, I b) const { return I(max_of(H(a), H(b))); }
};

template <Among kAmong>
QK_INLINE I pair_magnitudes(I pairs) {
  static_assert(kAmong != Among::numbers);
  return kAmong == Among::all     ? pairs & 0x7FFF7FFF
         : kAmong == Among::below ? I(U(pairs) ^ 0x80008000)
                                  : pairs;
}

template <Among kAmong>
QK_INLINE I pair_magnitudes(const uint8_t* p) {
  return pair_magnitudes<kAmong>(load<I>(p));
}

// The larger of each pair, as the bits of an fp32.
QK_INLINE I widen_larger(I pairs, DType dtype) {
  const I upper = max_of(pairs, pairs << 16) & ~0xFFFF;
  if (dtype == DType::bfloat16) return upper;
  uint8_t halves[2 * kLanes];
  store_u16(halves, upper >> 16);
  return bits_of(load_half(halves));
}

// The largest magnitude among whole vectors of any dtype.
template <Among kAmong = Among::all>
QK_INLINE int32_t largest_in(const Dense x, int64_t i, int64_t end) {
  if (x.dtype == DType::float32)
    return reduce<Max>(lane_maxima<kAmong>(static_cast<const float*>(x.data) + i, end - i));
  const uint8_t* from = offset(x.data, 2 * i);
  const int64_t vectors = ceil_div(end - i, kLanes);
  I pairs = greatest_of<PairMax>(vectors / 2,
                                 [from](int64_t j) { return pair_magnitudes<kAmong>(from + j * sizeof(I)); });
  if (vectors % 2)
    pairs = PairMax{}(pairs, pair_magnitudes<kAmong>(load_u16(from + vectors / 2 * sizeof(I))));
  return reduce<Max>(widen_larger(pairs, x.dtype));
}

// As raise_maxima, for a span of whole vectors that is not ragged.
template <Among kAmong>
void raise_narrow_maxima(const Dense x, const Span span, int32_t* maxima) {
  const int64_t cols = span.block_cols;
  const bool in_groups = span.head == cols && (cols == kLanes || cols % (2 * kLanes) == 0);
  int64_t b = 0;
  for (; in_groups && (b + kLanes) * cols <= span.count; b += kLanes) {
    const uint8_t* group = offset(x.data, 2 * b * cols);
    I lanes[kLanes] = {}, pairs;
    if (cols == kLanes) {
      QK_UNROLL
      for (int j = 0; j < kLanes / 2; ++j) lanes[j] = pair_magnitudes<kAmong>(group + j * sizeof(I));
      pairs = reduce_halves<PairMax>(lanes);
    } else {
      for (int64_t i = 0; i < cols; i += 2 * kLanes) {
        const uint8_t* p = group + 2 * i;
        QK_UNROLL
        for (int j = 0; j < kLanes; ++j, advance(p, 2 * cols))
          lanes[j] = PairMax{}(lanes[j], pair_magnitudes<kAmong>(p));
      }
      pairs = reduce_each<PairMax>(lanes);
    }
    store(maxima + b, max_of(load<I>(maxima + b), widen_larger(pairs, x.dtype)));
  }
  for (; b < span.blocks; ++b)
    maxima[b] = std::max(maxima[b], largest_in<kAmong>(x, span.start(b), span.start(b + 1)));
}

// ---- Any dtype

// A 16-bit x must suit raise_narrow_maxima.
template <Among kAmong>
QK_INLINE void raise_maxima(const Dense x, const Span& span, int32_t* maxima) {
  x.dtype == DType::float32 ? raise_maxima<kAmong>(static_cast<const float*>(x.data), span, maxima)
                            : raise_narrow_maxima<kAmong>(x, span, maxima);
}

// What is known of some blocks' values.
struct Maxima {
  int32_t* largest;  // With zero points, only among the values above zero.
  int32_t* below;    // Null without zero points.

  QK_INLINE Maxima from(int64_t block) const { return {largest + block, below ? below + block : nullptr}; }

  // To the end of a vector.
  QK_INLINE Maxima cleared(int64_t blocks) const {
    for (int64_t b = 0; b < blocks; b += kLanes) store(largest + b, I{});
    for (int64_t b = 0; below && b < blocks; b += kLanes) store(below + b, I{});
    return *this;
  }

  void raise_to(const Maxima& other, int64_t blocks) const {
    for (int64_t b = 0; b < blocks; ++b) largest[b] = std::max(largest[b], other.largest[b]);
    for (int64_t b = 0; below && b < blocks; ++b) below[b] = std::max(below[b], other.below[b]);
  }
};

// A Maxima for each worker.
class MaximaBuffers {
 public:
  MaximaBuffers() = default;
  MaximaBuffers(const Layout& layout, int64_t capacity, int64_t workers, Arena& arena)
      : largest_(arena.take<int32_t>(workers, capacity)) {
    if (layout.has_zero_point) below_ = arena.take<int32_t>(workers, capacity);
  }

  Maxima operator[](int64_t worker) const { return {largest_[worker], below_[worker]}; }

 private:
  PerWorker<int32_t> largest_, below_;
};

// ---- A whole tensor

// The largest magnitude among values [first, end). They are read as several streams side by side, which
// gemm/gemv.h explains.
template <DType kDtype>
int32_t largest_magnitude(const void* x, int64_t first, int64_t end) {
  constexpr int64_t kSize = size_of(kDtype), kStreams = 16, kLine = 64;
  const int64_t run = (end - first) * kSize / (kStreams * kLine) * kLine;
  I tops[2] = {};
  for (int64_t i = 0; i < run; i += kLine) {
    const uint8_t* p = offset(x, first * kSize + i);
    QK_UNROLL
    for (int stream = 0; stream < kStreams; ++stream, advance(p, run)) {
      prefetch_near(p, 4 * kLine);
      I& top = tops[stream % 2];
      for (size_t j = 0; j < kLine; j += sizeof(I))
        top = kSize == 4 ? max_of(top, magnitude_bits(load<F>(p + j)))
                         : PairMax{}(top, pair_magnitudes<Among::all>(p + j));
    }
  }
  I top = kSize == 4 ? max_of(tops[0], tops[1]) : widen_larger(PairMax{}(tops[0], tops[1]), kDtype);
  for (int64_t i = first + kStreams * run / kSize; i < end; i += kLanes)
    top = max_of(top, magnitude_bits(read_vector({x, kDtype}, i, end)));
  return reduce<Max>(top);
}

}  // namespace
}  // namespace qk::cpu
