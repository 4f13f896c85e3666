// The search for each block's scale.
//
// Each lane tries a different scale on the same weight. So a block may have any shape, no sum crosses lanes,
// and every instruction set adds in one order and makes the same choice.
#pragma once

#include "cpu/rounding/nearest.h"
#include "cpu/runtime/workers.h"
#include "cpu/simd/rows.h"
#include "formats/scale.h"
#include "problems/rounding.h"

namespace qk::cpu {
namespace {

// A block's two ends, as in range_ratio().
struct Ends {
  int32_t above = 0, below = 0;
};

// The scales to try. Number 0 is a plain cast's. The others are evenly spaced multiples of it, each in a few
// variants: with both signs, or with the three zero points that best centre the block.
class Candidates {
 public:
  static constexpr int kMost = 64;

  struct Some {
    I stored;
    F multiplier, zero_point;
  };

  Candidates(const Layout& layout, float global) : layout_(layout), global_(global) {
    const Element& e = layout.element;
    const bool is_signed = e.kind == ElementKind::integer && e.bits < 8 && !layout.has_zero_point &&
                           layout.scale.kind == ScaleKind::ratio;
    const int variants = layout.has_zero_point ? 3 : is_signed ? 2 : 1;
    count_ = layout.scale.is_power_of_two() ? 4 : layout.scale.is_two_level() ? 24 : 16 + 16 * variants;
    // Clipping pays with few bits and with large blocks. A float's grid repeats with each binade, so a
    // larger scale may suit it too.
    constexpr float kLeast[] = {0.35f, 0.5f, 0.7f, 0.8f, 0.87f, 0.9f, 0.93f};
    float least = kLeast[e.bits - 2];
    if (layout.block_rows * layout.block_cols > 256) least *= least;
    if (is_signed) least *= e.max / (e.max + 1);
    const float most = e.kind == ElementKind::floating ? 1.6f : 1.08f;
    const int steps = (count_ - 2) / variants;
    for (int i = 1; i < count_; ++i) {
      factors_[i] =
          most + (least - most) * static_cast<float>((i - 1) / variants) / static_cast<float>(steps);
      variants_[i] = layout.scale.is_power_of_two() ? (i == 1 ? 1 : 1 - i) : -((i - 1) % variants);
    }
  }

  int count() const { return count_; }

  // Numbers `first` and on. Any past the count repeat the plain scale.
  QK_INLINE Some operator()(Ends ends, int first) const {
    const Element& e = layout_.element;
    const F factor = load<F>(factors_ + first);
    const I variant = load<I>(variants_ + first), is_plain = factor == 0.0f;
    const I above = splat<I>(ends.above), below = splat<I>(ends.below), amax = max_of(above, below);
    const F multiple = is_plain ? splat<F>(1.0f) : factor;
    if (layout_.scale.kind != ScaleKind::ratio) {
      const I stored = layout_.scale.is_two_level()
                           ? relative_scale<F>(bits_of(bit_cast<F>(amax) * multiple), layout_, global_)
                           : e8m0_scale<F>(amax, e, layout_.rule);
      const I moved =
          layout_.scale.is_two_level() || stored[0] == 0xFF ? stored : clamp(stored + variant, 0, 254);
      return {moved, multiplier<F>(moved, layout_, global_), F{}};
    }
    const Element& type = layout_.scale.code;
    const F plain = layout_.has_zero_point ? range_ratio<F>(above, below, e) : magnitude_ratio<F>(amax, e);
    const I stored = encode_scale(plain * multiple, type);
    const F scale = decode_scale<F>(stored, type);
    if (!layout_.has_zero_point) {
      const int32_t sign = static_cast<int32_t>(uint32_t{1} << (type.bits - 1));
      return {stored | (variant & sign), variant != 0 ? -scale : scale, F{}};
    }
    const F middle = (bit_cast<F>(above) * 0.5f - bit_cast<F>(below) * 0.5f) / scale;
    const F centred = round_integer(to_float(variant) + 0.5f - middle, e);
    return {stored, scale, is_plain ? zero_point_of<F>(below, scale, e) : centred};
  }

 private:
  const Layout& layout_;
  float global_;
  int count_;
  float factors_[kMost] = {};
  int32_t variants_[kMost] = {};
};

class ScaleSearcher {
 public:
  ScaleSearcher(const ScaleSearch& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        candidates_(p.layout, p.global_scale),
        workers_(workers_for(device, p.layout.rows * p.layout.cols * 8, p.layout.blocks())),
        rows_(arena.take<float>(workers_, p.layout.block_cols)) {}

  void run() const {
    const Layout& layout = p_.layout;
    with_nearest(layout.element, [&](auto nearest) {
      parallel_for(device_, workers_, layout.blocks(), grain_for(layout.block_rows * layout.block_cols * 8),
                   [&](int64_t worker, int64_t begin, int64_t end) {
                     for (int64_t block = begin; block < end; ++block) search(block, rows_[worker], nearest);
                   });
    });
  }

 private:
  template <class Nearest>
  void search(int64_t block, float* buffer, const Nearest nearest) const {
    const Layout& layout = p_.layout;
    const int64_t top = block / layout.col_blocks * layout.block_rows;
    const int64_t left = block % layout.col_blocks * layout.block_cols;
    const int64_t bottom = std::min(top + layout.block_rows, layout.rows);
    const int64_t cols = std::min(layout.block_cols, layout.cols - left);

    I above{}, below{};
    for (int64_t row = top; row < bottom; ++row) {
      const float* w = view_row(p_.w, row * layout.cols + left, cols, buffer);
      for (int64_t k = 0; k < cols; k += kLanes) {
        const I bits = load<I>(w + k);
        above = max_of(above, bits);
        below = max_of(below, bits ^ kSignBit);
      }
    }
    const Ends ends{reduce<Max>(above), reduce<Max>(below)};

    constexpr int kVectors = Candidates::kMost / kLanes;
    const int vectors = static_cast<int>(ceil_div(candidates_.count(), kLanes));
    Candidates::Some tried[kVectors];
    F errors[kVectors] = {};
    for (int v = 0; v < vectors; ++v) tried[v] = candidates_(ends, v * kLanes);
    const float* importance = p_.importance + left;
    for (int64_t row = top; row < bottom; ++row) {
      const float* w = view_row(p_.w, row * layout.cols + left, cols, buffer);
      for (int v = 0; v < vectors; ++v) {
        // In steps of each lane's scale, so that no square overflows.
        const F inverse = 1.0f / tried[v].multiplier, zero_point = tried[v].zero_point;
        F sum{};
        for (int64_t k = 0; k < cols; ++k) {
          const F steps = inverse * w[k], error = nearest(steps, zero_point) - steps;
          sum += error * error * importance[k];
        }
        errors[v] += sum;
      }
    }

    // A NaN never wins, and nothing beats one.
    int best = 0;
    float least = errors[0][0];
    for (int v = 0; v < vectors; ++v) {
      const F step = tried[v].multiplier / tried[0].multiplier[0], error = errors[v] * step * step;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (error[lane] < least) least = error[lane], best = v * kLanes + lane;
      }
    }
    const Candidates::Some& winner = tried[best / kLanes];
    p_.stored[block] = winner.stored[best % kLanes];
    p_.multiplier[block] = winner.multiplier[best % kLanes];
    p_.zero_point[block] = static_cast<int8_t>(winner.zero_point[best % kLanes]);
  }

  const ScaleSearch& p_;
  const Device& device_;
  Candidates candidates_;
  int64_t workers_;
  PerWorker<float> rows_;
};

}  // namespace
}  // namespace qk::cpu
