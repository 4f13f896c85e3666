// The steps of a cast, on one span of a row at a time. cast.h and fused_cast.h put them in order.
#pragma once

#include "cpu/cast/encode.h"
#include "cpu/cast/maxima.h"
#include "cpu/cast/packing.h"

namespace qk::cpu {
namespace {

class Caster {
 public:
  // Spans have at most `cols` columns. With `keep_scales`, a fake quantize stores its scales too, in scratch.
  Caster(const Cast& problem, int64_t workers, int64_t cols, bool keep_scales, Arena& arena)
      : cast(problem),
        stored_(problem.out),
        stores_scales_(keep_scales || !problem.values),
        maxima_(cast.layout, scale_capacity(cast.layout, cols), workers, arena),
        scales_(cast.layout, cols, workers, arena),
        output_(arena.take<uint8_t>(workers, cast.values ? 4 * cols : cols + kPackedAtOnce)),
        met_nan_(arena.take<std::atomic<bool>>(1)) {
    const Layout& layout = cast.layout;
    // An integer's least code is one further from zero than its largest, and a zero point is any int8.
    const float reach = layout.element.max + (layout.has_zero_point ? 129 : 1);
    fast_limit_ = finite_max(cast.values ? cast.x.dtype : DType::float32) / reach;
    if (!cast.values || !keep_scales) return;
    stored_.scale = arena.take<uint8_t>(layout.blocks() * layout.scale.bytes());
    if (layout.has_zero_point) stored_.zero_point = arena.take<int8_t>(layout.blocks());
  }

  // Whether every block's scale is given, rather than found from its values.
  static bool has_static_scales(const Cast& cast) {
    return cast.given.data && !cast.layout.scale.is_two_level();
  }

  // Whether the scales depend on the largest magnitude in the whole tensor, as well as in each block.
  static bool needs_tensor_amax(const Cast& cast) {
    return !cast.given.data && cast.layout.scale.is_two_level();
  }

  // Stores all that is known before any block is seen.
  void begin(int32_t tensor_amax) {
    new (met_nan_) std::atomic<bool>(false);
    if (cast.layout.scale.is_two_level()) {
      global_ = cast.given.data ? checked_scale(load<float>(cast.given.data))
                                : global_scale(tensor_amax, cast.layout);
      if (cast.out.global_scale) *cast.out.global_scale = global_;
    } else if (cast.given.data) {
      store_given_scales();
    }
  }

  // ---- A span's scales, from its values or from those stored

  // Under a given scale, x must be fp32. Otherwise a 16-bit one must suit raise_narrow_maxima.
  void raise_maxima(Dense x, const Span& span, Maxima maxima) const {
    if (maxima.below) {
      cpu::raise_maxima<Among::above>(x, span, maxima.largest);
      cpu::raise_maxima<Among::below>(x, span, maxima.below);
    } else if (cast.given.data) {
      cpu::raise_maxima<Among::numbers>(static_cast<const float*>(x.data), span, maxima.largest);
    } else {
      cpu::raise_maxima<Among::all>(x, span, maxima.largest);
    }
  }

  Maxima cleared_maxima(int64_t worker, const Span& span) const {
    return maxima_[worker].cleared(span.blocks);
  }

  // Stores the scales of `count` blocks from `index` on, and gives their entries unless `scales` is null.
  void find_scales(Maxima maxima, int64_t index, int64_t count, SpanScales scales = {}) const {
    with_constant_scale(cast.layout, [&](const Layout& layout) __attribute__((always_inline)) {
      layout.scale.kind == ScaleKind::ratio
          ? find_ratios(layout, maxima, index, count, scales)
          : find_others(layout, maxima.largest, index, count, scales.multipliers);
    });
  }

  void use_maxima(int64_t worker, int64_t row_block, const Span& span) const {
    const int64_t index = row_block * cast.layout.col_blocks + span.first_block;
    find_scales(maxima_[worker], index, span.blocks, scales_[worker]);
    spread(span, scales_[worker]);
  }

  void use_stored_scales(int64_t worker, int64_t row, const Span& span) const {
    Quantized q = quantized(stored_, cast.layout);
    q.global_scale = &global_;
    read_scales(q, row, span, scales_[worker]);
  }

  // ---- Output

  // Writes the span's codes or values under the worker's multipliers, fetching what lies `lead` values on.
  void write(int64_t worker, Dense x, int64_t row, const Span& span, int64_t lead,
             bool may_round_twice = false) const {
    const int64_t first = row * cast.layout.cols + span.first, size = size_of(cast.x.dtype);
    const Division division = cast.layout.scale.is_power_of_two() ? Division::by_powers_of_two
                              : may_round_twice                   ? Division::approximate
                                                                  : Division::plain;
    // Scales found from the values have seen them all. Looking at them for a given one is quicker than
    // dividing.
    const bool is_bounded = !cast.given.data || largest_in(x, 0, span.count) < bits_of(Quotients::kLargest);
    const Quotients quotients{x,
                              span,
                              scales_[worker],
                              division,
                              is_bounded ? fast_limit_ : 0,
                              {cast.x.data, (first + lead) * size, size}};
    cast.values ? write_values(worker, quotients, first) : write_codes(worker, quotients, row);
  }

  // Clears the codes of blocks that write() marked. Other spans of those blocks may have been written before.
  void finish() const {
    if (!*met_nan_) return;
    const Layout& layout = cast.layout;
    for (int64_t row = 0; row < layout.rows; ++row) {
      for (int64_t b = 0; b < layout.col_blocks; ++b) {
        const int64_t index = row / layout.block_rows * layout.col_blocks + b;
        if (load_entries(stored_.scale, layout.scale.bytes(), index, layout.blocks())[0] !=
            layout.scale.code.nan_code)
          continue;
        const int64_t end = std::min(layout.cols, (b + 1) * layout.block_cols);
        clear_bits(cast.out.data + row * layout.row_bytes, b * layout.block_cols * layout.element.bits,
                   end * layout.element.bits);
      }
    }
  }

  const Cast cast;

 private:
  // An output this large will have left the cache before anything reads it, and not fetching it first saves a
  // third of the memory traffic.
  static constexpr int64_t kUncachedBytes = 32 << 20;

  void store_given_scales() const {
    const GivenScale& given = cast.given;
    const ScaleType type = cast.layout.scale;
    const int64_t blocks = cast.layout.blocks(), size = type.is_power_of_two() ? 1 : 4;
    for (int64_t b = 0; b < blocks; b += kLanes) {
      const I entries = given.per_block ? load_entries(given.data, size, b, blocks)
                                        : splat<I>(load_entries(given.data, size, 0, 1)[0]);
      store_entries(stored_.scale, type.bytes(), b, blocks - b, given_scale<F>(entries, type));
    }
    if (!given.zero_point || blocks == 0) return;
    given.zero_point_per_block ? memcpy(stored_.zero_point, given.zero_point, blocks)
                               : memset(stored_.zero_point, *given.zero_point, blocks);
  }

  // find_scales for ratios, and their zero points.
  QK_INLINE void find_ratios(const Layout& layout, Maxima maxima, int64_t index, int64_t count,
                             SpanScales scales) const {
    const Element& element = layout.element;
    const ScaleType& type = layout.scale;
    const Parts<true> stored = stores_scales_ ? stored_ : Parts<true>{};
    for (int64_t b = 0; b < count; b += kLanes) {
      const I largest = load<I>(maxima.largest + b), below = maxima.below ? load<I>(maxima.below + b) : I{};
      const RoundedScale scale = round_scale(
          maxima.below ? range_ratio<F>(largest, below, element) : magnitude_ratio<F>(largest, element),
          type);
      if (stored.scale) store_entries(stored.scale, type.bytes(), index + b, count - b, scale.stored);
      if (scales.multipliers) store(scales.multipliers + b, scale.value);
      if (!maxima.below) continue;
      const F zero_point = zero_point_of(below, scale.value, element);
      if (stored.zero_point)
        store_entries(stored.zero_point, 1, index + b, count - b, bits_of(zero_point + kIntegerAnchor));
      if (scales.zero_points) store(scales.zero_points + b, zero_point);
    }
  }

  // And for powers of two and two levels.
  QK_INLINE void find_others(const Layout& layout, const int32_t* maxima, int64_t index, int64_t count,
                             float* multipliers) const {
    const float global = global_;
    void* const scales = stores_scales_ ? stored_.scale : nullptr;
    for (int64_t b = 0; b < count; b += kLanes) {
      const I amax = load<I>(maxima + b), stored = dynamic_scale<F>(amax, layout, global);
      if (scales) store_entries(scales, layout.scale.bytes(), index + b, count - b, stored);
      if (!multipliers) continue;
      // Zeros come out the same under any scale, and e8m0 gives them a subnormal one, which x86 is slow at.
      const F value = multiplier<F>(stored, layout, global);
      store(multipliers + b, layout.scale.is_power_of_two() ? (amax == 0 ? splat<F>(1.0f) : value) : value);
    }
  }

  void write_values(int64_t worker, const Quotients& quotients, int64_t first) const {
    const int64_t count = quotients.span.count, size = size_of(cast.x.dtype);
    const bool direct = count % kLanes == 0;
    uint8_t* out = direct ? offset(cast.values, first * size) : output_[worker];
    const bool past_cache = direct && address(out) % sizeof(F) == 0 && cast.values != cast.x.data &&
                            cast.layout.rows * cast.layout.cols * size >= kUncachedBytes;

    with_encoder(cast.layout, [&](const auto& encoder) {
      with_dtype(cast.x.dtype, [&](auto dtype) { round_span<dtype()>(encoder, quotients, out, past_cache); });
    });
    if (!direct) memcpy(offset(cast.values, first * size), out, count * size);
  }

  void write_codes(int64_t worker, const Quotients& quotients, int64_t row) const {
    const Layout& layout = cast.layout;
    const Span& span = quotients.span;
    const int32_t bits = layout.element.bits, nan_code = layout.element.nan_code;
    uint8_t* packed = cast.out.data + row * layout.row_bytes + span.first * bits / 8;
    const bool direct = bits == 8 && span.count % kLanes == 0;
    uint8_t* codes = direct ? packed : output_[worker];

    const bool any_nan = with_encoder(layout, [&](const auto& encoder) {
      return with_dtype(quotients.x.dtype,
                        [&](auto dtype) { return encode_span<dtype()>(encoder, quotients, codes); });
    });
    if (any_nan) encode_nans(nan_code, quotients, codes);
    if (!direct) pack_codes(codes, span.count, bits, packed);
    if (any_nan && nan_code == 0 && cast.given.data) mark_nans(quotients, row);
  }

  // Under a given scale, a NaN that has no code takes its block's scale instead.
  void mark_nans(const Quotients& quotients, int64_t row) const {
    const Layout& layout = cast.layout;
    const Span& span = quotients.span;
    for (int64_t b = 0; b < span.blocks; ++b) {
      bool has_nan = false;
      for (int64_t i = span.start(b); i < span.start(b + 1); ++i)
        has_nan |= std::isnan(quotients.vector(i / kLanes * kLanes)[i % kLanes]);
      if (!has_nan) continue;
      const int64_t index = row / layout.block_rows * layout.col_blocks + span.first_block + b;
      store_entry(stored_.scale, layout.scale.bytes(), index, layout.scale.code.nan_code);
      *met_nan_ = true;
    }
  }

  static void clear_bits(uint8_t* bytes, int64_t begin, int64_t end) {
    for (; begin < end && begin % 8 != 0; ++begin) bytes[begin / 8] &= ~(1 << begin % 8);
    for (; begin < end && end % 8 != 0; --end) bytes[end / 8] &= ~(1 << (end - 1) % 8);
    memset(bytes + begin / 8, 0, (end - begin) / 8);
  }

  Parts<true> stored_;  // Where scales and zero points go: the output, or scratch.
  bool stores_scales_;
  float global_ = 1.0f, fast_limit_;
  MaximaBuffers maxima_;
  ScaleBuffers scales_;
  PerWorker<uint8_t> output_;
  std::atomic<bool>* met_nan_;
};

}  // namespace
}  // namespace qk::cpu
