// Dividing a span's values by their multipliers, without the divider where that gives the same bits.
#pragma once

#include "cpu/cast/scales.h"

namespace qk::cpu {
namespace {

enum class Division {
  plain,
  by_powers_of_two,  // The multipliers are, and so have exact reciprocals.
  approximate,       // A value within an ulp of a tie may take the other code.
};

// Four vectors make one of bytes.
constexpr int kGroupVectors = 4;
using Group = F[kGroupVectors];

// No named format has smaller blocks, and narrow vectors can then share their multipliers.
constexpr int kLeastFastBlock = 16;

// How a group's values are put in its vectors. A split pair of vectors has the even values and then the odd
// ones, which is the quickest way in and out of bfloat16.
template <DType kType, bool kDropsSigns, bool kSplits = false>
struct GroupLayout {
  static constexpr DType kDtype = kType;

  static QK_INLINE F vector(const uint8_t* group, int j) {
    if constexpr (kSplits) {
      const U pairs = load<U>(group + j / 2 * sizeof(U)) & (kDropsSigns ? 0x7FFF7FFFu : ~0u);
      return F(j % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
    const F values = load_values(group + j * kLanes * size_of(kDtype), kDtype);
    return kDropsSigns ? F(magnitude_bits(values)) : values;
  }

  // For vector j of the group at value `i`. Value c has entries[c >> shift].
  static QK_INLINE F entry(const float* entries, int shift, int64_t i, int j) {
    const auto of = [&](int j) {
      return splat<F>(entries[(i + j * kLanes / kLeastFastBlock * kLeastFastBlock) >> shift]);
    };
    if constexpr (kSplits && kLanes == kLeastFastBlock)
      return lane_numbers() < kLanes / 2 ? of(j & ~1) : of(j | 1);
    return of(j);
  }
};

// Memory to fetch while computing: `step` bytes for each value. Casts alternate between reading a span and
// working on it, and would otherwise leave the memory bus idle half the time.
struct Ahead {
  const void* from;
  int64_t distance, step;
};

struct Quotients {
  // Multipliers between this and its reciprocal leave no remainder subnormal where its quotient is near a
  // tie.
  static constexpr float kLargest = 0x1p60f;
  static constexpr int64_t kMostReciprocals = 4096 / kLanes;

  Dense x;  // In whole vectors.
  Span span;
  SpanScales scales;
  Division division;
  // Under a multiplier below this, no code's value saturates. It is 0 if some x may be NaN, or both beyond
  // kLargest and far beyond its scale.
  float fast_limit;
  Ahead ahead;

  QK_INLINE F vector(int64_t i) const { return load_values(offset(x.data, i * size_of(x.dtype)), x.dtype); }

  // The fast path, for a span where no quotient can be NaN and nothing overflows. If this is one, and suits
  // the GroupLayout, it calls `body(i, quotients, entries, is_uncorrected)` for each whole group, where
  // `entries(from, to)` gets its multipliers or zero points. Returns how many values that covered. A zero
  // quotient may have either sign, unless the layout drops signs.
  template <class Groups, class Body>
  QK_INLINE int64_t for_each_fast_group(Body body) const {
    constexpr int64_t kValues = kGroupVectors * kLanes, kSize = size_of(Groups::kDtype);
    const int64_t whole = span.count / kValues * kValues;
    float reciprocals[kMostReciprocals];
    if (whole == 0 || x.dtype != Groups::kDtype || fast_limit == 0 || !span.has_blocks_of(kLeastFastBlock) ||
        span.entries() > kMostReciprocals || !find_reciprocals(reciprocals)) {
      return 0;
    }
    const auto run = [&](auto needs_correction) {
      const int shift = span.shift();
      const auto divide = [&](int64_t i, Group& quotients) __attribute__((always_inline)) {
        QK_UNROLL
        for (int j = 0; j < kGroupVectors; ++j) {
          if (j * kLanes * kSize % 64 == 0)
            prefetch_near(ahead.from, ahead.distance + (i + j * kLanes) * ahead.step);
          const F value = Groups::vector(offset(x.data, i * kSize), j),
                  reciprocal = Groups::entry(reciprocals, shift, i, j);
          quotients[j] =
              needs_correction
                  ? corrected_product(value, Groups::entry(scales.multipliers, shift, i, j), reciprocal)
                  : value * reciprocal;
        }
      };
      const auto finish = [&](int64_t i, Group& quotients) __attribute__((always_inline)) {
        const auto entries = [&](const float* from, Group& to) __attribute__((always_inline)) {
          QK_UNROLL
          for (int j = 0; j < kGroupVectors; ++j) to[j] = Groups::entry(from, shift, i, j);
        };
        body(i, quotients, entries, !needs_correction);
      };
      // Division runs a group ahead. From load to store is a longer chain than a Zen's scheduler sees past.
      Group next;
      divide(0, next);
      for (int64_t i = 0; i < whole - kValues; i += kValues) {
        Group quotients = {next[0], next[1], next[2], next[3]};
        divide(i + kValues, next);
        finish(i, quotients);
      }
      finish(whole - kValues, next);
    };
    division == Division::plain ? run(std::true_type{}) : run(std::false_type{});
    return whole;
  }

  // Calls `body(i, quotient, multiplier)` for each vector from value `first` on.
  template <class Body>
  QK_INLINE void for_each_from(int64_t first, Body body) const {
    for (int64_t i = first; i < span.count; i += kLanes) {
      prefetch(ahead.from, ahead.distance + i * ahead.step);
      const F multiplier = entry_at(span, scales.multipliers, i);
      body(i, vector(i) / divisor(multiplier), multiplier);
    }
  }

 private:
  // The correctly rounded quotient, by Brisebarre, Muller and Raina, "Accelerating correctly rounded
  // floating-point division when the divisor is known in advance" (2004).
  static QK_INLINE F corrected_product(F value, F multiplier, F reciprocal) {
    if constexpr (!kMultiplyAddIsFused) return value / multiplier;
    const F estimate = value * reciprocal;
    return multiply_add(multiply_add(-estimate, multiplier, value), reciprocal, estimate);
  }

  // Returns whether all the multipliers suit the fast path.
  QK_INLINE bool find_reciprocals(float* reciprocals) const {
    const float limit = std::min(kLargest, fast_limit);
    I extreme{};
    for (int64_t b = 0, entries = span.entries(); b < entries; b += kLanes) {
      const F multiplier = lane_numbers() < static_cast<int32_t>(entries - b)
                               ? load<F>(scales.multipliers + b)
                               : splat<F>(1.0f);
      extreme |= ~((multiplier > 1 / kLargest) & (multiplier < limit));
      store(reciprocals + b, 1.0f / multiplier);
    }
    return reduce<Sum>(extreme) == 0;
  }
};

}  // namespace
}  // namespace qk::cpu
