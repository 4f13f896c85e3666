// Quantize and fake quantize.
//
// The matrix is cut into tiles, each within one row of blocks. Small blocks lie whole in a tile, which is
// read from memory once: maxima, scales, then codes while it is still in the cache. Large blocks take a pass
// for their maxima and a second for the codes. Static scales need only the second.
#pragma once

#include "cpu/cast/caster.h"
#include "cpu/cast/hadamard.h"

namespace qk::cpu {
namespace {

struct Tiling {
  static constexpr int64_t kTileBytes = 8192;
  static_assert(kTileBytes / 2 / kLanes <= Quotients::kMostReciprocals);
  // Several rows of this many bytes still stream well, and 128 of them fit in L2.
  static constexpr int64_t kLeastSpanBytes = 2048;
  // Whole blocks of up to this many values stay in L2 between the two looks at them.
  static constexpr int64_t kLargestTile = 1 << 17;

  bool holds_blocks;
  int64_t rows, cols;  // Of a tile.
  int64_t per_band;    // Tiles down one row of blocks.
  int64_t across, count;

  explicit Tiling(const Cast& cast) {
    const Layout& layout = cast.layout;
    const int64_t size = size_of(cast.x.dtype);
    // Spans hold whole blocks and whole rotations.
    const int64_t least = std::max<int64_t>(kSpanUnit, cast.rotate);
    const int64_t unit = std::min(std::lcm(layout.block_cols, least), round_up(layout.cols, least));
    holds_blocks = !Caster::has_static_scales(cast) && unit > 0 && layout.block_rows <= kLargestTile / unit;
    if (holds_blocks) {
      rows = layout.block_rows;
      // Maxima and scales are found kLanes blocks at a time.
      const int64_t wanted = std::max(
          {kTileBytes / size / rows, kLeastSpanBytes / size, rows == 1 && unit <= 256 ? kLanes * unit : 0});
      cols = std::max<int64_t>(1, wanted / unit) * unit;
    } else {
      cols = kTileBytes / size;
      rows = std::min(layout.block_rows,
                      layout.block_cols < kLanes ? 64 : ceil_div(cols, std::max<int64_t>(1, layout.cols)));
    }
    across = ceil_div(layout.cols, cols);
    cols = std::min(cols, round_up(layout.cols, kLanes));
    per_band = ceil_div(layout.block_rows, rows);
    count = layout.rows == 0 ? 0 : layout.row_blocks * per_band * across;
  }
};

class CastPlan {
 public:
  CastPlan(const Cast& problem, const Device& device, Arena& arena)
      : device_(device),
        cast_(as_one_row(problem)),
        tiling_(cast_),
        workers_(workers_for(device, cast_.layout.rows * cast_.layout.cols, tiling_.count)),
        caster_(cast_, workers_, tiling_.cols, !tiling_.holds_blocks, arena),
        values_(arena.take<float>(workers_, tiling_.cols)) {
    if (has_maxima_pass()) maxima_ = {cast_.layout, cast_.layout.blocks() + 2 * kLanes, workers_, arena};
    if (Caster::needs_tensor_amax(cast_) || is_one_block()) tensor_amax_ = arena.take<int32_t>(workers_, 1);
  }

  void run() {
    const bool is_only_maximum = has_maxima_pass() && is_one_block();
    const int32_t amax = Caster::needs_tensor_amax(cast_) || is_only_maximum ? find_tensor_amax() : 0;
    caster_.begin(amax);
    if (is_only_maximum) {
      store(maxima_[0].largest, splat<I>(amax));
      caster_.find_scales(maxima_[0], 0, 1);
    } else if (has_maxima_pass()) {
      store_all_scales();
    }
    for_each_tile([&](int64_t worker, int64_t band, int64_t first_row, int64_t end_row, const Span& span) {
      Dense x;  // A lone row is read only once.
      if (tiling_.holds_blocks) {
        const Maxima maxima = caster_.cleared_maxima(worker, span);
        for (int64_t row = first_row; row < end_row; ++row)
          caster_.raise_maxima(x = read(worker, row, span), span, maxima);
        if (end_row - first_row > 1) x = {};
        caster_.use_maxima(worker, band, span);
      } else {
        caster_.use_stored_scales(worker, first_row, span);
      }
      const int64_t lead = tiling_.across == 1 ? (end_row - first_row) * span.count : span.count;
      for (int64_t row = first_row; row < end_row; ++row) {
        caster_.write(worker, x.data ? x : read(worker, row, span), row, span, lead);
      }
    });
    caster_.finish();
  }

 private:
  static Cast as_one_row(Cast cast) {
    if (!cast.smooth && cast.layout.rows > 0 && cast.layout.cols > 0) cast.layout = flattened(cast.layout);
    return cast;
  }

  // An empty matrix has no tiles, and its scales come from maxima that stay zero.
  bool has_maxima_pass() const {
    return !Caster::has_static_scales(cast_) && (!tiling_.holds_blocks || tiling_.count == 0);
  }

  // Whether the tensor's maximum is all that its only block needs. Under a given tensor scale that must leave
  // out NaNs.
  bool is_one_block() const {
    return cast_.layout.blocks() == 1 && !cast_.given.data && !cast_.layout.has_zero_point;
  }

  template <class Body>
  void for_each_tile(const Body& body) const {
    const Layout& layout = cast_.layout;
    if (tiling_.count == 0) return;
    parallel_for(
        device_, workers_, tiling_.count, grain_for(tiling_.rows * tiling_.cols),
        [&](int64_t worker, int64_t begin, int64_t end) {
          int64_t across = begin % tiling_.across, down = begin / tiling_.across;
          for (int64_t tile = begin; tile < end; ++tile) {
            const int64_t band = tiling_.per_band == 1 ? down : down / tiling_.per_band;
            const int64_t row = band * layout.block_rows + (down - band * tiling_.per_band) * tiling_.rows;
            const int64_t end_row =
                std::min({row + tiling_.rows, (band + 1) * layout.block_rows, layout.rows});
            const int64_t col = across * tiling_.cols;
            if (row < end_row)
              body(worker, band, row, end_row, Span(layout, col, std::min(tiling_.cols, layout.cols - col)));
            if (++across == tiling_.across) across = 0, ++down;
          }
          finish_stores();
        });
  }

  // The span's values, smoothed and rotated, in whole vectors. They are widened into a buffer only if they
  // must be.
  Dense read(int64_t worker, int64_t row, const Span& span) const {
    const int64_t first = row * cast_.layout.cols + span.first;
    // Maxima under a given tensor scale must skip NaNs, which is done in fp32.
    const bool skips_nans = cast_.given.data && !Caster::has_static_scales(cast_);
    float* buffer = values_[worker];
    if (!cast_.smooth && (cast_.rotate > 1 || !(span.is_ragged() || skips_nans)))
      return rotated(whole_vectors(cast_.x, first, span.count, buffer), span, buffer);
    const float* x = view_row(cast_.x, first, span.count, buffer);
    if (cast_.smooth) {
      const float* smooth = cast_.smooth + span.first;
      const int64_t count = span.count, whole = count / kLanes * kLanes;
      for (int64_t i = 0; i < whole; i += kLanes) store(buffer + i, load<F>(x + i) / load<F>(smooth + i));
      for (int64_t i = whole; i < count; ++i) buffer[i] /= smooth[i];
      x = buffer;
    }
    return rotated({x}, span, buffer);
  }

  QK_INLINE Dense rotated(Dense x, const Span& span, float* buffer) const {
    if (cast_.rotate == 1) return x;
    rotate(x, span.count, cast_.rotate, buffer);
    return {buffer};
  }

  // In a pass that only reads, the hardware's prefetcher alone stalls at every page. A rotation fetches
  // for itself as it goes, which is better.
  void prefetch_after(int64_t row, const Span& span) const {
    if (cast_.rotate > 1 && !cast_.smooth) return;
    const int64_t size = size_of(cast_.x.dtype),
                  next = (row * cast_.layout.cols + span.first + span.count) * size;
    for (int64_t i = 0; i < span.count * size; i += 64) prefetch(cast_.x.data, next + i);
  }

  int32_t find_tensor_amax() const {
    const Layout& layout = cast_.layout;
    for (int64_t worker = 0; worker < workers_; ++worker) *tensor_amax_[worker] = 0;
    if (cast_.transforms()) {
      const Layout one_block =
          layout_of({layout.element, kWholeAxis, kWholeAxis, {}, {}}, layout.rows, layout.cols);
      for_each_tile([&](int64_t worker, int64_t, int64_t first_row, int64_t end_row, const Span& tile) {
        const Span span(one_block, tile.first, tile.count);
        for (int64_t row = first_row; row < end_row; ++row) {
          prefetch_after(row, span);
          caster_.raise_maxima(read(worker, row, span), span, {tensor_amax_[worker], nullptr});
        }
      });
    } else {
      parallel_for(device_, workers_, layout.rows * layout.cols, 4 * kElementsPerWorker,
                   [&](int64_t worker, int64_t first, int64_t end) {
                     const int32_t largest = with_dtype(cast_.x.dtype, [&](auto dtype) {
                       return largest_magnitude<dtype()>(cast_.x.data, first, end);
                     });
                     *tensor_amax_[worker] = std::max(*tensor_amax_[worker], largest);
                   });
    }
    int32_t amax = 0;
    for (int64_t worker = 0; worker < workers_; ++worker) amax = std::max(amax, *tensor_amax_[worker]);
    return amax;
  }

  void store_all_scales() const {
    const int64_t blocks = cast_.layout.blocks();
    for (int64_t worker = 0; worker < workers_; ++worker) maxima_[worker].cleared(blocks + kLanes);

    for_each_tile([&](int64_t worker, int64_t band, int64_t first_row, int64_t end_row, const Span& span) {
      const Maxima maxima = maxima_[worker].from(band * cast_.layout.col_blocks + span.first_block);
      for (int64_t row = first_row; row < end_row; ++row) {
        prefetch_after(row, span);
        caster_.raise_maxima(read(worker, row, span), span, maxima);
      }
    });
    for (int64_t worker = 1; worker < workers_; ++worker) maxima_[0].raise_to(maxima_[worker], blocks);
    caster_.find_scales(maxima_[0], 0, blocks);
  }

  const Device& device_;
  const Cast cast_;
  const Tiling tiling_;
  const int64_t workers_;
  Caster caster_;
  PerWorker<float> values_;
  MaximaBuffers maxima_;
  PerWorker<int32_t> tensor_amax_;
};

}  // namespace
}  // namespace qk::cpu
