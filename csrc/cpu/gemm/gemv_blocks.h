// The integer gemv for block-scaled operands. blocks.h has the arithmetic.
//
// A weight row is taken kLanes stretches at a time. Their vectors of products are reduced into one with a
// lane for each stretch, so that converting and scaling cost one instruction for them all.
#pragma once

#include "cpu/gemm/blocks.h"
#include "cpu/gemm/gemv_scales.h"

namespace qk::cpu {
namespace {

// The sums of kLanes stretches of kStretch columns, or if that is 0, of any whole number of vectors.
template <class Codes, int kStretch>
struct StretchSums {
  static constexpr int64_t kCols = Codes::kBits == 4 ? 8 * kLanes : kDotBytes;  // In one load of the weight.
  static constexpr int64_t kBytes = kCols * Codes::kBits / 8, kXWords = (Codes::kBits == 4 ? 2 : 1) * kLanes;
  // The vectors that are reduced. Each adds up kRepeats loads.
  static constexpr int kVectors = kStretch == 0 || kStretch >= kCols ? kLanes : kLanes * kStretch / kCols;
  static constexpr int kRepeats = ceil_div(kStretch, kCols);
  // How many of them can be reduced before the sums are widened. A load gives a narrow sum four products.
  static constexpr int kNarrowVectors =
      Codes::kIsNarrow && kRepeats > 0 ? Codes::kNarrowProducts / 4 / kRepeats : 0;

  // The stretch in each lane, since a reduction keeps to runs of four lanes for as long as it can.
  static QK_INLINE I order() {
    const I part = lane_numbers() / 4, place = lane_numbers() % 4;
    constexpr int kPerPart = std::max(1, 4 / kVectors),
                  kParts = kLanes / kVectors / kPerPart;  // Of a vector.
    return ((part / kParts * 4 + place / kPerPart) * kParts + part % kParts) * kPerPart + place % kPerPart;
  }

  template <int kCount>
  static QK_INLINE U add_neighbours(U a, U b) {
#ifdef QK_HAS_SMALL_NEIGHBOURS
    // A load gives a lane eight products.
    if constexpr (kRepeats == 1 && 4 * kCount <= Codes::kNarrowProducts) return add_small_neighbours(a, b);
#endif
    const U even = alternating_step<0, kCount, 4>(a, b), odd = alternating_step<1, kCount, 4>(a, b);
    return kCount <= kNarrowVectors ? U(UH(even) + UH(odd)) : even + odd;
  }

  // `add(partial, i)` adds the products of the ith load. If kIsShort, there are only `loads` of them.
  template <bool kIsShort, int kCount = kVectors, class Add>
  static QK_INLINE U of(int64_t repeats, int64_t loads, Add add, int first = 0) {
    U sum{};
    if (kIsShort && first * repeats >= loads) return sum;
    if constexpr (kCount > 1) {
      const U a = of<kIsShort, kCount / 2>(repeats, loads, add, first);
      const U b = of<kIsShort, kCount / 2>(repeats, loads, add, first + kCount / 2);
      sum = add_neighbours<kCount>(a, b);
    } else {
      const int64_t count = kIsShort ? std::min(repeats, loads - first * repeats) : repeats;
      QK_PRAGMA(GCC unroll 4)
      for (int64_t i = 0; i < count; ++i) {
        const int64_t load = first * repeats + i;
        sum = Codes::kIsNarrow && kNarrowVectors == 0 ? sum + Codes::widen(add(U{}, load)) : add(sum, load);
      }
    }
    return kCount == std::min(kVectors, kNarrowVectors) ? Codes::widen(sum) : sum;
  }
};

class BlockGemv {
 public:
  // Rows of x share only the reading of the weight, so the gemm soon wins.
  static bool takes(const Product& p) {
    if (p.m > kLanes / 2 || !has_integer_stretches(p)) return false;
    const int64_t cols = Stretches(p).cols;
    return cols == 16 || cols == 32 || cols == 64 || cols % (8 * kLanes) == 0;
  }

  BlockGemv(const Product& p, const Device& device, Arena& arena)
      : p_(p),
        streams_(p, device, arena),
        order_(preferred_order(true)),
        past_cache_(streams_.reads_past_cache()),
        stretches_(p),
        chunks_(ceil_div(stretches_.count, kLanes)),
        cols_(round_up(p.k, 8 * kLanes)),
        words_(cols_ / (p.w.layout.element.bits == 4 ? 4 : kDotDepth)),
        x_(arena.take<uint32_t>(p.m * words_)),
        x_chunks_(arena.take<XChunk>(p.m * chunks_)),
        x_multipliers_(arena.take<float>(p.x.layout.col_blocks + 2 * kLanes)),
        last_rows_(arena.take<uint8_t>(streams_.workers(), cols_)),
        scales_(p.w, p.w.layout.col_blocks + kLanes, streams_.workers(), arena),
        plain_(p, streams_.workers(), arena) {}

  void run() const {
    with_codes(p_.w.layout.element, [&](auto codes) {
      using Codes = decltype(codes);
      switch (stretches_.cols) {
        case 16:
          return run<Codes, 16>();
        case 32:
          return run<Codes, kUnrolled * 32>();
        case 64:
          return run<Codes, (kLanes > 4) * 64>();
        case 128:
          return run<Codes, (kLanes > 4) * 128>();
        default:
          return run<Codes, 0>();
      }
    });
  }

 private:
  // Bytes to prefetch, in each stream. Lines that pass the cache by are lost if they come too early.
  static constexpr int64_t kAhead = 384, kAheadInOrder = 4096;
  // Loops for a constant stretch take long to compile for the portable path, and gain it little.
  static constexpr bool kUnrolled = kIsa != Isa::scalar;

  // What a row of x brings to kLanes stretches, each in its lane.
  struct XChunk {
    F multipliers;
    U sums;    // Of its codes, and times the bias unless there are zero points.
    I blocks;  // The weight's, from `first_block`.
    int64_t first_block;
  };

  // Weight rows, `step` rows apart. Their fp16 scales are read in place if there is a pointer to them.
  struct Rows {
    const uint8_t *codes, *halves;
    int64_t step, count;
    const float* entries;
  };

  // A chunk of one weight row, with that row's scales, and the same chunk of x.
  struct Place {
    const uint8_t *codes, *halves;
    const float* entries;
    const uint32_t* x;
    const XChunk* chunk;
  };

  template <class Codes, int kStretch>
  void run() const {
    for (int64_t i = 0; i < p_.m; ++i) arrange_x<Codes, kStretch>(i);
    using Sums = StretchSums<Codes, kStretch>;
    const Layout& layout = p_.w.layout;
    const int64_t row_bytes = layout.row_bytes, read = ceil_div(p_.k, Sums::kCols) * Sums::kBytes;
    // A row's last load may run into the next row, against zeros in x, but not off the weight's end.
    const int64_t direct_rows = layout.rows + 1 - ceil_div(read, row_bytes);
    const int64_t rows_of_halves = has_halves() ? layout.rows - ceil_div(kLanes, layout.col_blocks) : 0;
    const float factor = has_halves() ? 1 : Codes::kUnit * kScalePrescale;
    streams_.run(order_, nullptr, [&](int64_t worker, const StreamRows& rows, U* sums) {
      Rows direct{p_.w.data + rows.first * row_bytes, nullptr, rows.step, rows.count, scales_[worker]};
      while (direct.count > 0 && rows[direct.count - 1] >= direct_rows) --direct.count;
      if (direct.count == kLanes && rows[kLanes - 1] < rows_of_halves) {
        direct.halves = offset(p_.w.scale, 2 * rows.first * layout.col_blocks);
      } else {
        scales_.read_multipliers(worker, rows, factor);
      }
      if (p_.w.zero_point)
        scales_.read_zero_points(worker, rows, [](const uint8_t* p) { return F(load_i8(p) + Codes::kBias); });
      for (int64_t i = 0; i < p_.m; ++i) {
        F lanes[kLanes];
        if (order_ != RowOrder::in_order || direct.count < kLanes) {
          unrolled<kLanes>([&](auto r) { lanes[r] = in_order(F{}); });  // GCC's `rep stos` is slow to start.
        }
        multiply<Codes, kStretch>(i, direct, lanes);
        for (int64_t r = direct.count; r < rows.count; ++r) {
          uint8_t* const copy = last_rows_[worker];
          memcpy(copy, p_.w.data + rows[r] * row_bytes, row_bytes),
              memset(copy + row_bytes, 0, read - row_bytes);
          multiply<Codes, kStretch>(i, {copy, nullptr, 0, 1, direct.entries + r * scales_.stride()},
                                    lanes + r);
        }
        sums[i] = U(reduce_each<Sum>(lanes) * kUndoPrescales);
      }
      plain_.mend(worker, 0, p_.m, rows, sums);
    });
  }

  // No code saturates under an fp16 scale, so x can take the weight's prescale too.
  bool has_halves() const { return p_.w.layout.scale == kFp16Scale && p_.w.layout.block_rows == 1; }

  template <class Codes, int kStretch>
  void arrange_x(int64_t row) const {
    using Sums = StretchSums<Codes, kStretch>;
    uint32_t* const x = x_ + row * words_;
    const uint8_t* const codes = p_.x.data + row * p_.k;
    for (int64_t col = 0, word = 0; col < p_.k; col += Sums::kCols, word += Sums::kXWords) {
      read_up_to<Sums::kCols>(codes, col, p_.k, [&](const uint8_t* p) {
        if constexpr (Codes::kBits == 8) return store(x + word, load_dot(p));
        // The even columns meet the weight's low nibbles, and the odd ones its high nibbles.
        const UH a = load<UH>(p), b = load<UH>(p + Sums::kCols / 2);
        store(x + word, saturated_bytes(H(a << 8) >> 8, H(b << 8) >> 8));
        store(x + word + kLanes, saturated_bytes(H(a) >> 8, H(b) >> 8));
      });
    }
    const float factor = kXScalePrescale * (has_halves() ? Codes::kUnit * kScalePrescale : 1);
    read_row_multipliers(p_.x, row, factor, x_multipliers_);
    const int64_t repeats = ceil_div(stretches_.cols, Sums::kCols), per_chunk = Sums::kVectors * repeats;
    const int64_t loads = ceil_div(p_.k, Sums::kCols);
    for (int64_t c = 0; c < chunks_; ++c) {
      const I stretch = Sums::order() + static_cast<int32_t>(c * kLanes);
      const I last = splat<I>(static_cast<int32_t>(stretches_.count - 1));
      const auto blocks = [&](int64_t per_block) {
        return __builtin_convertvector((to_float(min_of(stretch, last)) + 0.5f) / float(per_block), I);
      };
      const I x_blocks = blocks(stretches_.per_x_block), w_blocks = blocks(stretches_.per_w_block);
      const U sums = Sums::template of<true>(repeats, loads - c * per_chunk, [&](U partial, int64_t i) {
        for (int64_t word = 0; word < Sums::kXWords; word += kLanes) {
          partial = Codes::dot(partial, splat<U>(Codes::kOnes),
                               load<U>(x + (c * per_chunk + i) * Sums::kXWords + word));
        }
        return partial;
      });
      x_chunks_[row * chunks_ + c] = {permute(load<F>(x_multipliers_ + x_blocks[0]), x_blocks - x_blocks[0]),
                                      p_.w.zero_point ? sums : sums * Codes::kBias, w_blocks - w_blocks[0],
                                      w_blocks[0]};
    }
  }

  // Sums in lanes[r] the stretches of row `row` of x times the rth weight row. For rows that are far apart,
  // it must start at zero.
  template <class Codes, int kStretch>
  __attribute__((noinline)) void multiply(int64_t row, const Rows& rows, F* lanes) const {
    using Sums = StretchSums<Codes, kStretch>;
    const int64_t repeats = kStretch > 0 ? Sums::kRepeats : stretches_.cols / Sums::kCols;
    const int64_t per_chunk = Sums::kVectors * repeats, stride = scales_.stride();
    const int64_t zero_points = p_.w.zero_point ? scales_.zero_points() : 0;
    const int64_t step = rows.step * p_.w.layout.row_bytes;
    const int64_t half_step = rows.halves ? 2 * rows.step * p_.w.layout.col_blocks : 0;
    const int64_t loads = ceil_div(p_.k, Sums::kCols), rest = loads % per_chunk;
    const int64_t ahead = order_ == RowOrder::in_order && !past_cache_
                              ? kAheadInOrder
                              : std::clamp<int64_t>(2 * per_chunk * Sums::kBytes, kAhead, 1024);
    const bool past_cache = past_cache_;
    const auto add_chunk = [&](auto is_short, const Place& at, F sum) __attribute__((always_inline)) {
      const uint8_t* const w = at.codes;
      const XChunk& c = *at.chunk;
      const auto add = [&](U partial, int64_t i) __attribute__((always_inline)) {
        if (i * Sums::kBytes % 64 == 0) prefetch_weights(past_cache, w, i * Sums::kBytes + ahead);
        const uint32_t* words = at.x + i * Sums::kXWords;
        if constexpr (Codes::kBits == 8) {
          return Codes::dot(partial, Codes::load_w(w + i * Sums::kBytes), load<U>(words));
        } else {
          const U bytes = in_register(load<U>(w + i * Sums::kBytes));
          partial = Codes::dot(partial, Codes::high(bytes), load<U>(words + kLanes));
          return Codes::dot(partial, Codes::low(bytes), load<U>(words));
        }
      };
      U exact = Sums::template of<is_short()>(repeats, rest, add);
      if (zero_points) {
        exact -= U(permute(load<F>(at.entries + c.first_block + zero_points), c.blocks)) * c.sums;
      } else if (Codes::kBias != 0) {
        exact -= c.sums;
      }
      F scales;
      if (at.halves) {
        prefetch_weights(past_cache, at.halves + 2 * c.first_block, ahead / 4);
        scales = load_half(at.halves + 2 * c.first_block);
      } else {
        scales = load<F>(at.entries + c.first_block);
      }
      return multiply_add(to_float(I(exact)), permute(scales, c.blocks) * c.multipliers, sum);
    };
    const auto next_chunk = [per_chunk](Place& at) __attribute__((always_inline)) {
      advance(at.codes, per_chunk * Sums::kBytes), advance(at.x, per_chunk * Sums::kXWords), ++at.chunk;
    };
    const auto next_row = [=](Place& at) __attribute__((always_inline)) {
      at.codes += step, at.entries += stride, at.halves += half_step;
    };
    Place first{rows.codes, rows.halves, rows.entries, x_ + row * words_, x_chunks_ + row * chunks_};
    const XChunk* const whole = first.chunk + loads / per_chunk;
    F* const end = lanes + rows.count;
    if (order_ == RowOrder::in_order) {
      for (F* out = lanes; out != end; ++out, next_row(first)) {
        Place at = first;
        F sum{};
        for (; at.chunk != whole; next_chunk(at)) sum = add_chunk(std::false_type{}, at, sum);
        *out = rest > 0 ? add_chunk(std::true_type{}, at, sum) : sum;
      }
      return;
    }
    const auto add_to_all = [&](auto is_short) __attribute__((always_inline)) {
      Place at = first;
      for (F* sum = lanes; sum != end; ++sum, next_row(at)) *sum = add_chunk(is_short, at, *sum);
    };
    for (; first.chunk != whole; next_chunk(first)) add_to_all(std::false_type{});
    if (rest > 0) add_to_all(std::true_type{});
  }

  const Product& p_;
  const GemvRows streams_;
  const RowOrder order_;
  const bool past_cache_;
  const Stretches stretches_;
  const int64_t chunks_, cols_, words_;
  uint32_t* x_;
  XChunk* x_chunks_;
  float* x_multipliers_;
  const PerWorker<uint8_t> last_rows_;
  const StreamScales scales_;
  const PlainSums plain_;
};

}  // namespace
}  // namespace qk::cpu
