// The gemm that sums a stretch of codes before it scales them: in integers (blocks.h), or for a bf16 x, in
// fp32 (bfloat_codes.h).
//
// A slab of x's rows is packed into panels as wide as a tile. Each worker then unpacks a few whole weight
// rows at a time, which stay in L2 while the panels pass them.
#pragma once

#include "cpu/gemm/bfloat_codes.h"
#include "cpu/gemm/gemv.h"
#include "cpu/gemm/microkernels/block_tile.h"

namespace qk::cpu {
namespace {

class BlockGemm {
 public:
  static bool takes(const Product& p) {
#ifdef QK_HAS_BFLOAT_DOT
    if (p.m > kMostGemvRows && suits_bfloat_dot(p)) return true;
#endif
    return has_integer_stretches(p);
  }

  BlockGemm(const Product& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        stretches_(p),
        depth_(!p.x_is_quantized              ? 2
               : p.w.layout.element.bits == 4 ? 4
                                              : kDotDepth),
        stretch_words_(stretches_.cols / depth_),
        packed_words_(stretches_.count * (stretch_words_ + 2)),
        // An odd number of cache lines, so that a tile's rows fall in different sets.
        w_stride_(round_up(round_up(p.k, 64) / depth_, 32) + 16),
        entry_stride_(round_up(p.w.layout.col_blocks, 2 * kLanes) + kLanes),
        groups_(ceil_div(p.n, kGroup)),
        slab_(round_up(ceil_div(p.m, ceil_div(p.m, kMostRows)), kPanel)),
        block_groups_(std::clamp<int64_t>(kResidentBytes / (4 * w_stride_ * kGroup), 1, kMostCols / kGroup)),
        workers_(
            workers_for(device, static_cast<int64_t>(std::min(1e18, 1.0 * slab_ * p.n * p.k / 64)), groups_)),
        x_(arena.take<uint32_t>(slab_ * packed_words_)),
        x_multipliers_(arena.take<float>(workers_, p.x_is_quantized ? p.x.layout.col_blocks + kLanes : 0)),
        w_(arena.take<uint32_t>(workers_, block_groups_ * kGroup * w_stride_)),
        entries_(arena.take<float>(workers_, (1 + p.w.layout.has_zero_point) * zero_points())),
        plain_(p, workers_, arena) {}

  void run() const {
#ifdef QK_HAS_BFLOAT_DOT
    if (!p_.x_is_quantized) {
      return run<BfloatCodes>(stretches_.cols == 32 ? block_tile_kernel<BfloatCodes, 32, true, false>()
                                                    : block_tile_kernel<BfloatCodes, 16, false, false>());
    }
#endif
    with_codes(p_.w.layout.element, [&](auto codes) {
      using Codes = decltype(codes);
      run<Codes>(p_.w.zero_point ? block_tile_kernel<Codes, true>(stretches_.cols)
                                 : block_tile_kernel<Codes, false>(stretches_.cols));
    });
  }

 private:
  static constexpr int64_t kPanel = kBlockVectors * kLanes;
  static constexpr int64_t kGroup = std::max(kLanes, kTileRows);  // Weight rows: whole tiles and vectors.
  static constexpr int64_t kMostRows = 512, kMostCols = 64;
  // Of unpacked weight in L2, and of a panel in L1.
  static constexpr int64_t kResidentBytes = kLanes == 16 ? 448 << 10 : 200 << 10, kPanelBytes = 16 << 10;

  // How far past its multiplier a zero point is.
  int64_t zero_points() const { return block_groups_ * kGroup * entry_stride_; }

  template <class Codes>
  void run(const BlockTileKernel& kernel) const {
    for (int64_t first = 0; first < p_.m; first += slab_) {
      const int64_t rows = std::min(slab_, p_.m - first), vectors = ceil_div(rows, kLanes);
      const int64_t packers = std::min(workers_, workers_for(device_, rows * p_.k / 2, vectors));
      parallel_for(device_, packers, vectors, 1, [&](int64_t worker, int64_t begin, int64_t end) {
        for (int64_t vector = begin; vector < end; ++vector) pack_x<Codes>(worker, first, vector, vectors);
      });
      parallel_for(device_, workers_, groups_, 2, [&](int64_t worker, int64_t begin, int64_t end) {
        for (int64_t group = begin; group < end; group += block_groups_) {
          const int64_t col = group * kGroup, cols = std::min(block_groups_, end - group) * kGroup;
          unpack_weights<Codes>(worker, col, cols);
          multiply_block(kernel, worker, first, rows, col, cols);
        }
      });
    }
  }

  // Transposes one vector of the slab's rows into its panel. Rows past the end of x repeat the last.
  template <class Codes>
  void pack_x(int64_t worker, int64_t first, int64_t vector, int64_t vectors) const {
    const int64_t row = first + vector * kLanes, rows = std::min<int64_t>(kLanes, p_.m - row);
    const int64_t panel = vector / kBlockVectors;
    const int64_t width = std::min<int64_t>(kBlockVectors, vectors - panel * kBlockVectors) * kLanes;
    uint32_t* const start = x_ + panel * kPanel * packed_words_ + vector % kBlockVectors * kLanes;
    constexpr int64_t size = Codes::kIsFloat ? 2 : 1;
    const uint8_t* const x = Codes::kIsFloat ? offset(p_.x_dense.data, 0) : p_.x.data;
    uint32_t* out = start;
    U square[kLanes];
    for (int64_t stretch = 0, word = 0; stretch < stretches_.count; ++stretch, out += 2 * width) {
      U sums{};
      uint32_t* const first_word = out;
      for (const int64_t end = word + stretch_words_; word < end; ++word, out += width) {
        if (word % kLanes == 0) {
          QK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            square[i] = read_up_to<size * Codes::kDepth * kLanes>(
                x + (row + std::min<int64_t>(i, rows - 1)) * p_.k * size, word * Codes::kDepth * size,
                p_.k * size, [](const uint8_t* p) { return Codes::load_x(p); });
          }
          transpose(square);
        }
        store(out, square[word % kLanes]);
        if constexpr (Codes::kIsFloat) {
          sums |= Codes::tiny_values(square[word % kLanes]);
        } else {
          sums += Codes::widen(Codes::dot(U{}, splat<U>(Codes::kOnes), square[word % kLanes]));
        }
      }
      if constexpr (Codes::kIsFloat) {
        // A NaN in a row with a tiny value sends that row the plain way.
        store(first_word, load<U>(first_word) | sums);
      } else {
        store(out + width, sums * -uint32_t(p_.w.zero_point ? 1 : Codes::kBias));
      }
    }
    if constexpr (Codes::kIsFloat) return;
    for (int64_t i = 0; i < kLanes; ++i) {
      const float* multiplier = x_multipliers_[worker];
      if (i < rows) read_row_multipliers(p_.x, row + i, kXScalePrescale, x_multipliers_[worker]);
      out = start + stretch_words_ * width + i;
      for (int64_t stretch = 0, left = stretches_.per_x_block; stretch < stretches_.count; ++stretch) {
        store(out + stretch * (stretch_words_ + 2) * width, *multiplier);
        if (--left == 0) left = stretches_.per_x_block, ++multiplier;
      }
    }
  }

  // Rows past the end of the weight repeat the last.
  template <class Codes>
  void unpack_weights(int64_t worker, int64_t col, int64_t cols) const {
    for (int64_t r = 0; r < cols; ++r) {
      const int64_t row = std::min(col + r, p_.n - 1);
      float* const entries = entries_[worker] + r * entry_stride_;
      if constexpr (Codes::kIsFloat) {
        Codes::unpack(plain_.reader(), row, w_[worker] + r * w_stride_);
      } else {
        unpack_integers<Codes>(row, w_[worker] + r * w_stride_, entries + zero_points());
      }
      // A float x has no scale of its own to carry its prescale.
      read_row_multipliers(p_.w, row, Codes::kUnit * kScalePrescale * (Codes::kIsFloat ? kXScalePrescale : 1),
                           entries);
    }
  }

  template <class Codes>
  QK_INLINE void unpack_integers(int64_t row, uint32_t* out, float* biased_zero_points) const {
    constexpr int64_t kBytes = Codes::kDepth * kLanes * Codes::kBits / 8;
    const Layout& layout = p_.w.layout;
    const int64_t bytes = round_up(p_.k, 32) * Codes::kBits / 8,
                  readable = (layout.rows - row) * layout.row_bytes;
    const uint8_t* const codes = p_.w.data + row * layout.row_bytes;
    for (int64_t i = 0; i < bytes; i += kBytes, out += kLanes) {
      prefetch(codes, i + 2048);
      store(out, read_up_to<kBytes>(codes, i, readable, [](const uint8_t* p) { return Codes::load_w(p); }));
    }
    for (int64_t b = 0; p_.w.zero_point && b < layout.col_blocks; b += kLanes) {
      store(biased_zero_points + b,
            load_entries(p_.w.zero_point, 1, first_scale(layout, row) + b, layout.blocks(),
                         [](const uint8_t* p) { return load_i8(p) + Codes::kBias; }));
    }
  }

  void multiply_block(const BlockTileKernel& kernel, int64_t worker, int64_t first, int64_t rows, int64_t col,
                      int64_t cols) const {
    const int64_t vectors = ceil_div(rows, kLanes), units = ceil_div(p_.k, kernel.unit);
    const int64_t rounds = ceil_div(4 * kPanel * packed_words_, kPanelBytes);
    const int64_t per_round = ceil_div(stretches_.count, rounds), tiles = cols / kBlockRows;
    BlockTile tile;
    tile.w_stride = w_stride_, tile.multiplier_stride = entry_stride_, tile.zero_points = zero_points();
    tile.units_per_stretch = stretches_.cols / kernel.unit, tile.stretches_per_block = stretches_.per_w_block;
    F sums[kMostCols * kBlockVectors];
    for (int64_t vector = 0; vector < vectors; vector += kBlockVectors) {
      const int64_t wide = std::min<int64_t>(kBlockVectors, vectors - vector);
      const int64_t x_words = (stretch_words_ + 2) * wide * kLanes;
      std::fill_n(sums, cols * kBlockVectors, F{});
      for (int64_t stretch = 0; stretch < stretches_.count; stretch += per_round) {
        const int64_t count = std::min(per_round, stretches_.count - stretch);
        const int64_t block = stretch / stretches_.per_w_block;
        tile.x = x_ + vector * kLanes * packed_words_ + stretch * x_words;
        tile.units = std::min(count * tile.units_per_stretch, units - stretch * tile.units_per_stretch);
        tile.stretches_left = (block + 1) * stretches_.per_w_block - stretch;
        // Each tile prefetches its share of the next round's x.
        tile.input = {address(tile.x + count * x_words), std::min<int64_t>(64, ceil_div(2 * x_words, tiles))};
        for (int64_t r = 0; r < cols; r += kBlockRows, tile.input.next += 2 * count * tile.input.step) {
          tile.w = w_[worker] + r * w_stride_ + stretch * stretch_words_;
          tile.multipliers = entries_[worker] + r * entry_stride_ + block;
          tile.sums = sums + r * kBlockVectors;
          kernel.multiply[wide - 1](tile);
        }
      }
      write_panel(worker, sums, first + vector * kLanes, std::min(kPanel, rows - vector * kLanes), col, cols);
    }
  }

  void write_panel(int64_t worker, const F* sums, int64_t row, int64_t rows, int64_t col,
                   int64_t cols) const {
    for (int64_t j = 0; j < std::min(cols, p_.n - col); j += kLanes) {
      const Epilogue epilogue(p_, col + j);
      for (int64_t i = 0; i < rows; i += kLanes) {
        U square[kLanes];
        QK_UNROLL
        for (int r = 0; r < kLanes; ++r)
          square[r] = U(sums[(j + r) * kBlockVectors + i / kLanes] * kUndoPrescales);
        transpose(square);
        const int64_t count = std::min<int64_t>(kLanes, rows - i);
        plain_.mend(worker, row + i, count, StreamRows{col + j, 1, std::min<int64_t>(kLanes, p_.n - col - j)},
                    square);
        epilogue.write(row + i, count, square, nullptr, U{});
      }
    }
  }

  const Product& p_;
  const Device& device_;
  const Stretches stretches_;
  const int64_t depth_, stretch_words_, packed_words_, w_stride_, entry_stride_;
  const int64_t groups_, slab_, block_groups_, workers_;
  uint32_t* x_;
  const PerWorker<float> x_multipliers_;
  const PerWorker<uint32_t> w_;
  const PerWorker<float> entries_;
  const PlainSums plain_;
};

}  // namespace
}  // namespace qk::cpu
