// The product for many rows of x, blocked for the caches around tile.h's loop.
//
// x is packed a slab of rows at a time, into panels as wide as a tile. Each worker then takes a range of
// weight rows, a block at a time: it makes the block into words, unless its codes already are, multiplies it
// by each panel, and transposes the finished sums into the output. No more than a block of the weight is ever
// decoded.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/microkernels/tile.h"
#include "cpu/gemm/pack.h"
#include "cpu/runtime/workers.h"

namespace qk::cpu {
namespace {

template <bool kExact>
class Gemm {
 public:
  Gemm(const Product& p, const Device& device, Arena& arena)
      : p_(p), device_(device), words_(round_up(ceil_div(p.k, kDepth), kPaired ? 2 * kLanes : 1)) {
    const int64_t groups = ceil_div(p.n, kGroup), vectors = ceil_div(p.m, kLanes);
    const int64_t cost = static_cast<int64_t>(std::min(1e18, 1.0 * p.m * p.n * (words_ + 16) / 16));
    workers_ = workers_for(device, cost, groups * vectors);
    // Splitting n reads the weight once between all workers. Only a narrow weight leaves some to split m.
    const int64_t n_parts = std::min(workers_, ceil_div(groups, 2));
    m_parts_ = workers_ / n_parts;
    workers_ = n_parts * m_parts_;

    // If a worker's rows of x stay in L2, the weight streams past them. Words that are the codes themselves
    // cost nothing to make again, so those rows are limited to fit. Otherwise a decoded block stays and x
    // streams.
    const int64_t panel_bytes = std::max<int64_t>(words_, 1) * 4 * kPanel;
    const int64_t panels = ceil_div(ceil_div(vectors, m_parts_), kVectors);
    const int64_t fitting = std::max<int64_t>(1, kResidentBytes / panel_bytes);
    streams_weight_ = kCodesAreWords || panels <= fitting;
    const int64_t most = std::min(streams_weight_ ? fitting : panels, ceil_div(kMostRows, kPanel));
    block_rows_ = ceil_div(panels, ceil_div(panels, most)) * kPanel;
    block_cols_ = std::min(groups * kGroup, streams_weight_ ? kStreamedCols : kResidentCols);
    block_words_ = std::max<int64_t>(
        kLanes, round_up(kCodesAreWords ? words_ : std::min(words_, kDecodedWords), kLanes));

    const int64_t slab = block_rows_ * m_parts_;
    x_ = arena.take<uint32_t>(slab * words_);
    x_multipliers_ = arena.take<float>(kExact ? slab : 0);
    packed_ = arena.take<uint32_t>(workers_, std::max(block_cols_ * packed_stride(), kLanes * kPackedWords));
    sums_ = arena.take<uint32_t>(workers_, block_cols_ * (words_ > block_words_ ? block_rows_ : kPanel));
    if constexpr (kExact && kDotIsBiased) compensation_ = arena.take<uint32_t>(m_parts_, groups * kGroup);
    if constexpr (kPaired) {
      x_compensation_ = arena.take<uint32_t>(slab);
      pair_sums_ = arena.take<U>(workers_, block_cols_);
    }
    if constexpr (!kExact) {
      x_scales_ = FloatRows::scale_buffers(p, kPackedWords, workers_, arena);
      w_scales_ = {p.w.layout, block_words_, workers_, arena};
    }
  }

  void run() const {
    const FloatRows x(p_);
    const Reader w(p_.w);
    const int64_t groups = ceil_div(p_.n, kGroup), slab = block_rows_ * m_parts_;
    for (int64_t first = 0; first < p_.m; first += slab) {
      const int64_t vectors = ceil_div(std::min(slab, p_.m - first), kLanes);
      const int64_t packers = std::min(workers_, workers_for(device_, vectors * kLanes * words_, vectors));
      parallel_for(device_, packers, vectors, 1, [&](int64_t worker, int64_t begin, int64_t end) {
        for (int64_t vector = begin; vector < end; ++vector) pack_x(x, worker, first, vector, vectors);
      });
      // A task is a group of weight rows against one part of the slab.
      parallel_for(device_, workers_, m_parts_ * groups, block_cols_ / kGroup,
                   [&](int64_t worker, int64_t task, int64_t end) {
                     while (task < end) {
                       const int64_t in_slab = task / groups * block_rows_, col = task % groups * kGroup;
                       const int64_t rows = std::min(block_rows_, p_.m - first - in_slab);
                       if (rows <= 0) return;
                       const int64_t cols =
                           std::min({block_cols_, (end - task) * kGroup, groups * kGroup - col});
                       multiply_block(w, worker, first + in_slab, in_slab, rows, col, cols);
                       task += cols / kGroup;
                     }
                   });
    }
  }

 private:
  static constexpr int64_t kDepth = kExact ? kDotDepth : 1;
  static constexpr bool kCodesAreWords = kDepth == 4, kPaired = kExact && kDotIsPaired;
  static constexpr int64_t kVectors = kTileVectors<kExact>, kPanel = kVectors * kLanes;
  static constexpr int64_t kGroup = std::max(kLanes, kTileRows);  // Weight rows: whole tiles and vectors.
  // Measured on a 1.25 MB L2. Processors without AVX-512 often have 512 kB.
  static constexpr int64_t kResidentBytes = kLanes == 16 ? 448 << 10 : 256 << 10;
  static constexpr int64_t kMostRows = 512, kResidentCols = 128;
  // Few enough for int8 rows to stay in L1 beside a panel, since they are read more than once.
  static constexpr int64_t kStreamedCols = kExact ? 16 : 32;
  static constexpr int64_t kDecodedWords = kLanes == 16 ? 512 : kPaired ? 192 : 256;
  static constexpr int64_t kPackedWords = 256;
  static constexpr int64_t kTilesPerLine = 16 / kTileRows;  // Of fp32 output.

  // An odd number of cache lines, so that a tile's rows fall in different sets.
  int64_t packed_stride() const { return round_up(block_words_, 32) + 16; }

  // Transposes one vector of the slab's rows into its panel. Rows past the end of x are zeros.
  void pack_x(const FloatRows& x, int64_t worker, int64_t first, int64_t vector, int64_t vectors) const {
    const int64_t row = first + vector * kLanes, rows = std::min<int64_t>(kLanes, p_.m - row);
    const int64_t panel = vector / kVectors, width = std::min(kVectors, vectors - panel * kVectors) * kLanes;
    uint32_t* out = x_ + panel * kPanel * words_ + vector % kVectors * kLanes;
    uint32_t* words = packed_[worker];
    if constexpr (kExact) store(x_multipliers_ + vector * kLanes, row_multipliers(p_.x, row, rows));
    memset(words + rows * kPackedWords, 0, (kLanes - rows) * kPackedWords * 4);
    U compensation[kLanes] = {};
    for (int64_t word = 0; word < words_; word += kPackedWords) {
      const int64_t col = word * kDepth, cols = std::min(kPackedWords * kDepth, p_.k - col);
      for (int64_t i = 0; i < rows; ++i) {
        if constexpr (kPaired) {
          compensation[i] = read_paired_words(p_.x.data + (row + i) * p_.k + col, cols,
                                              words + i * kPackedWords, compensation[i]);
        } else if constexpr (kExact) {
          read_int8_words(p_.x.data + (row + i) * p_.k + col, cols, kDotBias, words + i * kPackedWords);
        } else {
          x.read(row + i, col, cols, x_scales_[worker], reinterpret_cast<float*>(words + i * kPackedWords));
        }
      }
      for (int64_t j = 0, count = std::min(kPackedWords, words_ - word); j < count; j += kLanes) {
        U square[kLanes];
        QK_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<U>(words + i * kPackedWords + j);
        transpose(square);
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - j); ++i)
          store(out + (word + j + i) * width, square[i]);
      }
    }
    if constexpr (kPaired) store(x_compensation_ + vector * kLanes, reduce_each<Sum>(compensation));
  }

  // Points the tile at words [word, word + tile.words) of `cols` weight rows. Rows past the end are zeros.
  __attribute__((noinline)) void pack_weights(const Reader& w, int64_t worker, int64_t col, int64_t cols,
                                              int64_t word, Tile& tile) const {
    const int64_t first = word * kDepth, count = std::min(tile.words * kDepth, p_.k - first);
    // A row's last word may run into the next row, against zeros in x, but not off the weight's end.
    if (kCodesAreWords && (p_.n - col - cols + 1) * p_.k >= words_ * kDepth) {
      tile.w = w.codes(col, first);
      tile.w_stride = p_.k;
      return;
    }
    const Span span(p_.w.layout, first, count);
    const int64_t stride = packed_stride(), row_bytes = p_.w.layout.row_bytes;
    const int64_t ahead = streams_weight_ ? cols * row_bytes : packed_bytes(count, p_.w.layout.element.bits);
    const int64_t rows = std::min(cols, p_.n - col);
    uint32_t* out = packed_[worker];
    U* const pair_sums = pair_sums_[worker];
    if (kPaired && word == 0) std::fill_n(pair_sums, cols, U{});
    const uint8_t* codes = w.codes(col, first);
    for (int64_t row = 0; row < rows; ++row, out += stride, codes += row_bytes) {
      if constexpr (kExact) {
        for (int64_t i = 0; i < count && !streams_weight_; i += 64) prefetch(codes, ahead + i);
      }
      if constexpr (kPaired) {
        pair_sums[row] = read_paired_words(codes, count, out, pair_sums[row]);
      } else if constexpr (kExact) {
        read_int8_words(codes, count, 0, out);
      } else {
        w.read(col + row, span, kFloatMax, w_scales_[worker], reinterpret_cast<float*>(out), ahead);
      }
    }
    for (int64_t row = rows; row < cols; ++row, out += stride) memset(out, 0, tile.words * 4);
    tile.w = offset(packed_[worker], 0);
    tile.w_stride = 4 * stride;
  }

  void multiply_block(const Reader& w, int64_t worker, int64_t row, int64_t in_slab, int64_t rows,
                      int64_t col, int64_t cols) const {
    const int64_t vectors = ceil_div(rows, kLanes), tiles = ceil_div(cols, kTileRows),
                  size = size_of(p_.out_dtype);
    const auto panel = [&](int64_t vector, int64_t word) {
      return x_ + (in_slab + vector * kLanes) * words_ + word * std::min(kVectors, vectors - vector) * kLanes;
    };
    // With no words there is still one round, which writes sums of nothing.
    for (int64_t word = 0; word < std::max<int64_t>(words_, 1); word += block_words_) {
      Tile tile{};
      tile.words = std::min(block_words_, words_ - word);
      tile.accumulate = word > 0;
      if (words_ > 0) pack_weights(w, worker, col, cols, word, tile);
      const uint8_t* const block = tile.w;
      const bool is_last = word + tile.words == words_;
      // Each tile prefetches its share of whatever streams: the next weight rows, or the next panel. Those
      // rows are fetched end to end, so a round of words goes on from where the last one stopped.
      tile.input = {address(w.codes(col, 0)) + cols * (p_.k + word * kDepth),
                    kExact ? ceil_div(kDepth * kTileRows, ceil_div(vectors, kVectors)) : 0};
      for (int64_t vector = 0; vector < vectors; vector += kVectors) {
        if (!streams_weight_) {
          const uint32_t* next = vector + kVectors < vectors ? panel(vector + kVectors, word)
                                                             : panel(0, is_last ? 0 : word + tile.words);
          tile.input = {address(next), ceil_div(4 * kPanel, tiles)};
        }
        tile.x = panel(vector, word);
        const int64_t first = vector * kLanes, panel_rows = std::min(kPanel, rows - first);
        const int64_t lines = ceil_div(panel_rows, kTilesPerLine);
        // Sums that need not outlast their panel all take the same place, which stays in L1.
        uint32_t* const sums = sums_[worker] + (words_ > block_words_ ? first * block_cols_ : 0);
        tile.output_lines = is_last ? lines : 0;
        for (int64_t t = 0; t < tiles; ++t) {
          tile.w = block + t * kTileRows * tile.w_stride;
          tile.sums = sums + t * kTileRows * kPanel;
          const int64_t line =
              (row + first + t % kTilesPerLine * lines) * p_.n + col + t / kTilesPerLine * 16;
          tile.output = {address(p_.out) + line * size, p_.n * size};
          multiply_tile<kExact>(tile, std::min(kVectors, vectors - vector));
          tile.input.next += tile.words * tile.input.step;
        }
        // A panel's stores are few enough to drain while the next one is multiplied.
        if (is_last) write_panel(worker, sums, row + first, in_slab + first, panel_rows, col, cols);
      }
    }
  }

  // What x's bias added to the sums of kLanes weight rows. It is found with a part's first panel, while those
  // rows are in the cache.
  U weight_compensation(int64_t part, int64_t col, bool is_first_panel) const {
    uint32_t* kept = compensation_[part] + col;
    if (is_first_panel) {
      const int64_t k = p_.k, whole = col + kLanes <= p_.n ? k / kDotBytes * kDotBytes : 0;
      U lanes[kLanes] = {};
      for (int64_t i = 0; i < whole; i += kDotBytes) {
        const uint8_t* codes = p_.w.data + col * k + i;
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r, advance(codes, k))
          lanes[r] = dot(lanes[r], splat<U>(kDotBias), load_dot(codes));
      }
      U rest[kLanes];
      if (whole < k) {
        for (int r = 0; r < kLanes; ++r)
          rest[r] = bias_compensation(p_.w.data + std::min(col + r, p_.n - 1) * k + whole, k - whole);
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r) lanes[r] += rest[r];
      }
      store(kept, reduce_each<Sum>(lanes));
    }
    return load<U>(kept);
  }

  void write_panel(int64_t worker, const uint32_t* sums, int64_t row, int64_t in_slab, int64_t rows,
                   int64_t col, int64_t cols) const {
    for (int64_t j = 0; j < std::min(cols, p_.n - col); j += kLanes) {
      const Epilogue epilogue(p_, col + j);
      U compensation{};
      if constexpr (kExact && kDotIsBiased)
        compensation =
            weight_compensation(in_slab / block_rows_, col + j, row == in_slab && in_slab % block_rows_ == 0);
      if (kPaired && words_ > 0) compensation = reduce_each<Sum>(pair_sums_[worker] + j);
      for (int64_t i = 0; i < rows; i += kLanes) {
        const U x_compensation = kPaired ? load<U>(x_compensation_ + in_slab + i) : U{};
        U square[kLanes];
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r) square[r] = load<U>(sums + (j + r) * kPanel + i) - x_compensation;
        transpose(square);
        epilogue.write(row + i, std::min<int64_t>(kLanes, rows - i), square,
                       kExact ? x_multipliers_ + in_slab + i : nullptr, compensation);
      }
    }
  }

  const Product& p_;
  const Device& device_;
  const int64_t words_;
  int64_t workers_, m_parts_;
  bool streams_weight_;
  int64_t block_rows_, block_cols_, block_words_;
  uint32_t *x_, *x_compensation_ = nullptr;
  float* x_multipliers_;
  PerWorker<uint32_t> packed_, sums_, compensation_;
  PerWorker<U> pair_sums_;  // For each weight row of a block, from read_paired_words.
  ScaleBuffers x_scales_, w_scales_;
};

}  // namespace
}  // namespace qk::cpu
