// The largest magnitude in each block of a span.
#pragma once

#include "cpu/cast/scales.h"
#include "cpu/runtime/elementwise.h"

namespace qk::cpu {
namespace {

template <bool kSkipNan, class V>
QK_INLINE Bits<V> magnitude(V value) {
  const Bits<V> bits = magnitude_bits(value);
  if constexpr (kSkipNan) return bits > kInfBits ? Bits<V>{} : bits;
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
template <bool kSkipNan>
QK_INLINE I lane_maxima(const float* x, int64_t count) {
  return greatest_of<Max>(ceil_div(count, kLanes),
                          [x](int64_t j) { return magnitude<kSkipNan>(load<F>(x + j * kLanes)); });
}

// Raises maxima[b] to the largest magnitude in block b of the span, whose values are in buffer `x`.
template <bool kSkipNan>
void raise_maxima(const float* x, const Span span, int32_t* maxima) {
  int64_t b = 0;
  if (span.block_cols == 1) {
    for (; b < span.count; b += kLanes)
      store(maxima + b, max_of(load<I>(maxima + b), magnitude<kSkipNan>(load<F>(x + b))));
    return;
  }
  if (span.is_ragged()) {
    for (; b < span.blocks; ++b) {
      const int64_t begin = span.start(b), end = span.start(b + 1), whole = (end - begin) / kLanes * kLanes;
      int32_t top = whole > 0 ? reduce<Max>(lane_maxima<kSkipNan>(x + begin, whole)) : 0;
      for (int64_t i = begin + whole; i < end; ++i) top = std::max(top, magnitude<kSkipNan>(x[i]));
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
        lanes[j] = max_of(lanes[j], magnitude<kSkipNan>(load<F>(p)));
    }
    store(maxima + b, max_of(load<I>(maxima + b), reduce_each<Max>(lanes)));
  }
  for (; b < span.blocks; ++b) {
    const int64_t begin = span.start(b);
    maxima[b] = std::max(maxima[b], reduce<Max>(lane_maxima<kSkipNan>(x + begin, span.start(b + 1) - begin)));
  }
}

// ---- 16-bit values, which are not widened first: their magnitudes order as integers too

struct PairMax {
  QK_INLINE I operator()(I a, I b) const { return I(max_of(H(a), H(b))); }
};

QK_INLINE I pair_magnitudes(const uint8_t* p) { return load<I>(p) & 0x7FFF7FFF; }

// The larger of each pair, as the bits of an fp32.
QK_INLINE I widen_larger(I pairs, DType dtype) {
  const I upper = max_of(pairs, pairs << 16) & ~0xFFFF;
  if (dtype == DType::bfloat16) return upper;
  uint8_t halves[2 * kLanes];
  store_u16(halves, upper >> 16);
  return bits_of(load_half(halves));
}

// The largest magnitude among whole vectors of any dtype.
QK_INLINE int32_t largest_in(const Dense x, int64_t i, int64_t end) {
  if (x.dtype == DType::float32)
    return reduce<Max>(lane_maxima<false>(static_cast<const float*>(x.data) + i, end - i));
  const uint8_t* from = offset(x.data, 2 * i);
  const int64_t vectors = ceil_div(end - i, kLanes);
  I pairs =
      greatest_of<PairMax>(vectors / 2, [from](int64_t j) { return pair_magnitudes(from + j * sizeof(I)); });
  if (vectors % 2) pairs = PairMax{}(pairs, load_u16(from + vectors / 2 * sizeof(I)) & 0x7FFF);
  return reduce<Max>(widen_larger(pairs, x.dtype));
}

// As raise_maxima, for a span of whole vectors that is not ragged.
void raise_narrow_maxima(const Dense x, const Span span, int32_t* maxima) {
  const int64_t cols = span.block_cols;
  const bool in_groups = span.head == cols && (cols == kLanes || cols % (2 * kLanes) == 0);
  int64_t b = 0;
  for (; in_groups && (b + kLanes) * cols <= span.count; b += kLanes) {
    const uint8_t* group = offset(x.data, 2 * b * cols);
    I lanes[kLanes] = {}, pairs;
    if (cols == kLanes) {
      QK_UNROLL
      for (int j = 0; j < kLanes / 2; ++j) lanes[j] = pair_magnitudes(group + j * sizeof(I));
      pairs = reduce_halves<PairMax>(lanes);
    } else {
      for (int64_t i = 0; i < cols; i += 2 * kLanes) {
        const uint8_t* p = group + 2 * i;
        QK_UNROLL
        for (int j = 0; j < kLanes; ++j, advance(p, 2 * cols))
          lanes[j] = PairMax{}(lanes[j], pair_magnitudes(p));
      }
      pairs = reduce_each<PairMax>(lanes);
    }
    store(maxima + b, max_of(load<I>(maxima + b), widen_larger(pairs, x.dtype)));
  }
  for (; b < span.blocks; ++b)
    maxima[b] = std::max(maxima[b], largest_in(x, span.start(b), span.start(b + 1)));
}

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
        top =
            kSize == 4 ? max_of(top, magnitude_bits(load<F>(p + j))) : PairMax{}(top, pair_magnitudes(p + j));
    }
  }
  I top = kSize == 4 ? max_of(tops[0], tops[1]) : widen_larger(PairMax{}(tops[0], tops[1]), kDtype);
  for (int64_t i = first + kStreams * run / kSize; i < end; i += kLanes)
    top = max_of(top, magnitude_bits(read_vector({x, kDtype}, i, end)));
  return reduce<Max>(top);
}

}  // namespace
}  // namespace qk::cpu
