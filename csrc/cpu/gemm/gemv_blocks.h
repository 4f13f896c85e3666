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

  // The stretch in each lane, since a reduction of few vectors keeps to AVX2's halves.
  static QK_INLINE I order() {
    if constexpr (kVectors > kNearLanes || kNearLanes == kLanes) {
      return lane_numbers();
    } else {
      constexpr int kPerHalf = kNearLanes / kVectors;
      const I half = lane_numbers() / kNearLanes, place = lane_numbers() % kNearLanes;
      return (place / kPerHalf * 2 + half) * kPerHalf + place % kPerHalf;
    }
  }

  // `add(partial, i)` adds the products of the ith load. If kIsShort, there are only `loads` of them.
  template <bool kIsShort, int kCount = kVectors, class Add>
  static QK_INLINE U of(int64_t repeats, int64_t loads, Add add, int first = 0) {
    U sum{};
    if (kIsShort && first * repeats >= loads) return sum;
    if constexpr (kCount > 1) {
      const U a = of<kIsShort, kCount / 2>(repeats, loads, add, first);
      const U b = of<kIsShort, kCount / 2>(repeats, loads, add, first + kCount / 2);
      const U even = alternating_step<0, kCount>(a, b), odd = alternating_step<1, kCount>(a, b);
      sum = kCount <= kNarrowVectors ? U(UH(even) + UH(odd)) : even + odd;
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
  // Bytes to prefetch, in each stream.
  static constexpr int64_t kAhead = 512;
  // Loops for a constant stretch take long to compile for the portable path, and gain it little.
  static constexpr bool kUnrolled = kIsa != Isa::scalar;

  // What a row of x brings to kLanes stretches, each in its lane.
  struct XChunk {
    F multipliers;
    U sums;    // Of its codes, and times the bias unless there are zero points.
    I blocks;  // The weight's, from `first_block`.
    int64_t first_block;
  };

  template <class Codes, int kStretch>
  void run() const {
    for (int64_t i = 0; i < p_.m; ++i) arrange_x<Codes, kStretch>(i);
    streams_.run(RowOrder::far_apart, nullptr, [&](int64_t worker, const StreamRows& rows, U* sums) {
      scales_.read_multipliers(worker, rows, Codes::kUnit * kScalePrescale);
      if (p_.w.zero_point)
        scales_.read_zero_points(worker, rows, [](const uint8_t* p) { return F(load_i8(p) + Codes::kBias); });
      for (int64_t i = 0; i < p_.m; ++i) sums[i] = U(multiply_rows<Codes, kStretch>(worker, i, rows));
      plain_.mend(worker, 0, p_.m, rows, sums);
    });
  }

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
    read_row_multipliers(p_.x, row, kXScalePrescale, x_multipliers_);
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

  // Lane r is row `row` of x times weight row rows[r].
  template <class Codes, int kStretch>
  QK_INLINE F multiply_rows(int64_t worker, int64_t row, const StreamRows& rows) const {
    using Sums = StretchSums<Codes, kStretch>;
    const int64_t row_bytes = p_.w.layout.row_bytes, read = ceil_div(p_.k, Sums::kCols) * Sums::kBytes;
    // A row's last load may run into the next row, against zeros in x, but not off the weight's end.
    int64_t direct = rows.count;
    while (direct > 0 && (p_.w.layout.rows - rows[direct - 1]) * row_bytes < read) --direct;
    F lanes[kLanes] = {};
    multiply<Codes, kStretch>(row, p_.w.data + rows.first * row_bytes, rows.step * row_bytes, direct,
                              scales_[worker], lanes);
    for (int64_t r = direct; r < rows.count; ++r) {
      memset(last_rows_[worker] + row_bytes, 0, read - row_bytes);
      memcpy(last_rows_[worker], p_.w.data + rows[r] * row_bytes, row_bytes);
      multiply<Codes, kStretch>(row, last_rows_[worker], 0, 1, scales_[worker] + r * scales_.stride(),
                                lanes + r);
    }
    return reduce_each<Sum>(lanes) * kUndoPrescales;
  }

  // Adds to lanes[r] the stretches of `count` weight rows, `step` bytes apart.
  template <class Codes, int kStretch>
  __attribute__((noinline)) void multiply(int64_t row, const uint8_t* codes, int64_t step, int64_t count,
                                          const float* multipliers, F* lanes) const {
    using Sums = StretchSums<Codes, kStretch>;
    const int64_t repeats = kStretch > 0 ? Sums::kRepeats : stretches_.cols / Sums::kCols;
    const int64_t per_chunk = Sums::kVectors * repeats, stride = scales_.stride();
    const int64_t zero_points = p_.w.zero_point ? scales_.zero_points() : 0;
    const uint32_t* x = x_ + row * words_;
    const XChunk* chunk = x_chunks_ + row * chunks_;
    int64_t loads = ceil_div(p_.k, Sums::kCols);
    const auto add_chunk = [&](auto is_short) __attribute__((always_inline)) {
      const XChunk c = *chunk;
      const uint8_t* w = codes;
      const float* entries = multipliers + c.first_block;
      for (F *sum = lanes, *end = lanes + count; sum != end; ++sum, w += step, entries += stride) {
        const auto add = [w, x](U partial, int64_t i) __attribute__((always_inline)) {
          if (i * Sums::kBytes % 64 == 0) prefetch_near(w, i * Sums::kBytes + kAhead);
          const uint32_t* words = x + i * Sums::kXWords;
          if constexpr (Codes::kBits == 8) {
            return Codes::dot(partial, Codes::load_w(w + i * Sums::kBytes), load<U>(words));
          } else {
            const U bytes = load<U>(w + i * Sums::kBytes);
            return Codes::dot(Codes::dot(partial, Codes::low(bytes), load<U>(words)), Codes::high(bytes),
                              load<U>(words + kLanes));
          }
        };
        U exact = Sums::template of<is_short()>(repeats, loads, add);
        if (zero_points) {
          exact -= U(permute(load<F>(entries + zero_points), c.blocks)) * c.sums;
        } else if (Codes::kBias != 0) {
          exact -= c.sums;
        }
        *sum = multiply_add(to_float(I(exact)), permute(load<F>(entries), c.blocks) * c.multipliers, *sum);
      }
    };
    for (; loads >= per_chunk; loads -= per_chunk, ++chunk) {
      add_chunk(std::false_type{});
      codes += per_chunk * Sums::kBytes, x += per_chunk * Sums::kXWords;
    }
    if (loads > 0) add_chunk(std::true_type{});
  }

  const Product& p_;
  const GemvRows streams_;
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
