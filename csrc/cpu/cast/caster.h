// The steps of a cast, on one span of a row at a time. cast.h and fused_cast.h put them in order.
#pragma once

#include "cpu/cast/encode.h"
#include "cpu/cast/maxima.h"
#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

class Caster {
 public:
  // Spans have at most `cols` columns. With `keep_scales`, a fake quantize stores its scales too, in scratch.
  Caster(const Cast& problem, int64_t workers, int64_t cols, bool keep_scales, Arena& arena)
      : cast(problem), scales_(problem.out.scale), stores_scales_(keep_scales || !problem.values) {
    const Layout& layout = cast.layout;
    // An integer's least code is one further from zero than its largest.
    fast_limit_ = finite_max(cast.values ? cast.x.dtype : DType::float32) / (layout.element.max + 1);
    maxima_ = arena.take<int32_t>(workers, scale_capacity(layout, cols));
    multipliers_ = arena.take<float>(workers, scale_capacity(layout, cols));
    output_ = arena.take<uint8_t>(workers, cast.values ? 4 * cols : cols + kPackedAtOnce);
    met_nan_ = arena.take<std::atomic<bool>>(1);
    if (cast.values && keep_scales) scales_ = arena.take<uint8_t>(blocks() * layout.scale.bytes());
  }

  // Whether every block's scale is given, rather than found from its values.
  static bool has_static_scales(const Cast& cast) {
    return cast.given.data && !cast.layout.scale.is_two_level();
  }

  // Whether the scales depend on the largest magnitude in the whole tensor, as well as in each block.
  static bool needs_tensor_amax(const Cast& cast) {
    return !cast.given.data && cast.layout.scale.is_two_level();
  }

  int64_t blocks() const { return cast.layout.row_blocks * cast.layout.col_blocks; }

  // Stores all that is known before any block is seen.
  void begin(int32_t tensor_amax) {
    const ScaleType type = cast.layout.scale;
    new (met_nan_) std::atomic<bool>(false);
    if (type.is_two_level()) {
      global_ = cast.given.data ? checked_scale(load<float>(cast.given.data))
                                : global_scale(tensor_amax, cast.layout);
      if (cast.out.global_scale) *cast.out.global_scale = global_;
    } else if (cast.given.data) {
      const int64_t count = cast.given.per_block ? blocks() : 1;
      for (int64_t b = 0; b < blocks(); b += kLanes) {
        I given = load_scales(cast.given.data, type, cast.given.per_block ? b : 0, count);
        if (!cast.given.per_block) given = splat<I>(given[0]);
        store_scales(scales_, type, b, blocks() - b,
                     type.is_fp32() ? bits_of(checked_scale(F(given))) : given);
      }
    }
  }

  // ---- A span's multipliers, from its values or from stored scales

  // A 16-bit x must suit raise_narrow_maxima.
  void raise_maxima(Dense x, const Span& span, int32_t* maxima) const {
    if (x.dtype != DType::float32) return raise_narrow_maxima(x, span, maxima);
    const float* values = static_cast<const float*>(x.data);
    cast.given.data ? cpu::raise_maxima<true>(values, span, maxima)
                    : cpu::raise_maxima<false>(values, span, maxima);
  }

  int32_t* cleared_maxima(int64_t worker, const Span& span) const {
    for (int64_t b = 0; b < span.blocks; b += kLanes) store(maxima_[worker] + b, I{});
    return maxima_[worker];
  }

  // Stores the scales of `count` blocks from `index` on. `multipliers` may be null.
  void find_scales(const int32_t* maxima, int64_t index, int64_t count, float* multipliers) const {
    const Layout layout = cast.layout;
    const float global = global_;
    for (int64_t b = 0; b < count; b += kLanes) {
      const I amax = load<I>(maxima + b), stored = dynamic_scale<F>(amax, layout, global);
      if (stores_scales_) store_scales(scales_, layout.scale, index + b, count - b, stored);
      if (!multipliers) continue;
      // Zeros come out the same under any scale, and e8m0 gives them a subnormal one, which x86 is slow at.
      const F value = multiplier<F>(stored, layout, global);
      store(multipliers + b, layout.scale.is_power_of_two() ? (amax == 0 ? splat<F>(1.0f) : value) : value);
    }
  }

  void use_maxima(int64_t worker, int64_t row_block, const Span& span) const {
    const int64_t index = row_block * cast.layout.col_blocks + span.first_block;
    find_scales(maxima_[worker], index, span.blocks, multipliers_[worker]);
    spread_multipliers(span, multipliers_[worker]);
  }

  void use_stored_scales(int64_t worker, int64_t row, const Span& span) const {
    read_multipliers({{nullptr, scales_, &global_}, cast.layout}, row, span, multipliers_[worker]);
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
                              multipliers_[worker],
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
        if (load_scales(scales_, layout.scale, index, blocks())[0] != layout.scale.code.nan_code) continue;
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

  void write_values(int64_t worker, const Quotients& quotients, int64_t first) const {
    const int64_t count = quotients.span.count, size = size_of(cast.x.dtype);
    const bool direct = count % kLanes == 0;
    uint8_t* out = direct ? offset(cast.values, first * size) : output_[worker];
    const bool past_cache = direct && address(out) % sizeof(F) == 0 && cast.values != cast.x.data &&
                            cast.layout.rows * cast.layout.cols * size >= kUncachedBytes;

    with_encoder(cast.layout.element, [&](const auto& encoder) {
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

    const bool any_nan = with_encoder(layout.element, [&](const auto& encoder) {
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
      store_scale(scales_, layout.scale, index, layout.scale.code.nan_code);
      *met_nan_ = true;
    }
  }

  static void clear_bits(uint8_t* bytes, int64_t begin, int64_t end) {
    for (; begin < end && begin % 8 != 0; ++begin) bytes[begin / 8] &= ~(1 << begin % 8);
    for (; begin < end && end % 8 != 0; --end) bytes[end / 8] &= ~(1 << (end - 1) % 8);
    memset(bytes + begin / 8, 0, (end - begin) / 8);
  }

  void* scales_;
  bool stores_scales_;
  float global_ = 1.0f, fast_limit_;
  PerWorker<int32_t> maxima_;
  PerWorker<float> multipliers_;
  PerWorker<uint8_t> output_;
  std::atomic<bool>* met_nan_;
};

}  // namespace
}  // namespace qk::cpu
