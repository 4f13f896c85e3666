#include "cuda/gemm/product_plan.h"

#include "cuda/common/device.h"
#include "formats/scale.h"

namespace qk::cuda {
namespace {

// The gemv kernel reads w once for every 16 rows. The repeats come from L2, which pays for a second pass
// always, and for up to eight where tiles would leave most of the card idle.
constexpr int64_t kAlwaysGemvRows = 32;
constexpr int64_t kMayGemvRows = 128;

// A decoder keeps 32-bit offsets within a tile of up to 256 rows.
constexpr int64_t kDecodeColsLimit = 1 << 24;

PackAs pack_codes_as(const Quantized& q, int chunk) {
  const bool in_place = q.layout.row_bytes % chunk == 0 && is_aligned(q.data, chunk % 16 == 0 ? 16 : 8);
  return in_place ? PackAs::none : PackAs::copy;
}

// A decoder reads one scale for a chunk, or two adjacent bytes for the two halves of one.
bool can_decode(const Quantized& w) {
  const Layout& layout = w.layout;
  const int bits = layout.element.bits;
  const Scales scales = scales_of(layout);
  // The other widths, and 6 bits under other scales, are too rare for compiled kernels of their own.
  if (bits != 4 && bits != 8 && (bits != 6 || scales != Scales::table)) return false;
  if (layout.cols >= kDecodeColsLimit) return false;
  const bool converts = layout.scale.kind == ScaleKind::ratio &&
                        (layout.scale == kFp16Scale || has_fp32_exponent(layout.scale.code));
  if (scales == Scales::general && !converts) return false;
  if (!is_blocked(layout) || layout.block_cols % chunk_codes(bits) == 0) return true;
  return layout.block_cols == 16 && scales == Scales::table && layout.col_blocks % 2 == 0 &&
         is_aligned(w.scale, 2);
}

Math math_of(const Product& p, const Target& target) {
  if (is_exact_int8(p)) return Math::int8;
  const Layout &x = p.x.layout, &w = p.w.layout;
  if (target.arch >= 89 && p.x_is_quantized && x.element == w.element) {
    const auto scales_whole_stages = [](const Layout& layout) {
      return layout.scale.is_fp32() && (!is_blocked(layout) || layout.block_cols % kStageBytes == 0);
    };
    if (!is_blocked(x) && !is_blocked(w)) {
      if (w.element == kE4m3) return Math::e4m3;
      if (w.element == kE5m2) return Math::e5m2;
    } else if (w.element == kE4m3 && 2 * p.m > kAlwaysGemvRows && scales_whole_stages(x) &&
               scales_whole_stages(w)) {
      return Math::e4m3_blocks;
    }
  }
  return can_decode(p.w) ? Math::decode : Math::bfloat;
}

// Whether each value, less a factor for its row, fits bf16's 8 significant bits.
bool fits_bfloat(const Layout& layout) {
  const Element& e = layout.element;
  if (e.kind == ElementKind::codebook) return false;
  const int code_bits = layout.has_zero_point            ? 8
                        : e.kind == ElementKind::integer ? e.bits - 1
                                                         : e.mantissa_bits + 1;
  const bool scale_adds_bits = is_blocked(layout) && !layout.scale.is_power_of_two();
  return code_bits + (scale_adds_bits ? layout.scale.code.mantissa_bits + 1 : 0) <= 8;
}

PackAs pack_values_as(const Product& p, const Plan& plan) {
  if (p.x_is_quantized) return fits_bfloat(p.x.layout) ? PackAs::bfloat : PackAs::bfloat_pair;
  const bool in_place = is_aligned(p.x_dense.data, 16) && 2 * p.k % plan.x_chunk == 0;
  if (p.x_dense.dtype == DType::bfloat16) return in_place ? PackAs::none : PackAs::bfloat;
  const bool splits = p.x_dense.dtype == DType::float16 && plan.math == Math::decode &&
                      p.m <= kAlwaysGemvRows && is_light(p.w.layout.element.bits);
  return in_place && splits ? PackAs::none : PackAs::bfloat_pair;
}

// The epilogue broadcasts an fp32 vector or one fp32, and TMA needs 16-byte rows.
bool suits_cutlass(const Product& p, const Plan& plan, const Target& target) {
  const auto plain_scale = [](const Layout& layout) {
    return layout.scale.is_fp32() && !is_blocked(layout) &&
           (layout.block_rows == 1 || layout.row_blocks == 1);
  };
  const auto fits = [](int64_t size) { return size <= INT32_MAX / 2; };
  return target.cutlass && (plan.math == Math::int8 || plan.math == Math::e4m3) &&
         p.m > kGemmTiles[false].x_rows && p.k > 0 && fits(p.m) && fits(p.n) && fits(p.k) &&
         plain_scale(p.x.layout) && plain_scale(p.w.layout) && p.out_dtype != DType::int32 &&
         (p.bias.data == nullptr || p.bias.dtype == p.out_dtype) && is_aligned(p.out, 16) &&
         p.n * size_of(p.out_dtype) % 16 == 0;
}

}  // namespace

Plan plan_product(const Product& p, const Target& target) {
  Plan plan{Kernel::gemm, math_of(p, target), PackAs::none, PackAs::none, false, 16, 16, 0};
  if (plan.math == Math::decode) {
    const int bits = p.w.layout.element.bits, codes = chunk_codes(bits);
    plan.x_chunk = 2 * codes;
    plan.w_chunk = codes * bits / 8;
    plan.chunks = ceil_div(p.k, codes);
    plan.x = pack_values_as(p, plan);
    plan.w = pack_codes_as(p.w, plan.w_chunk);
  } else if (plan.math == Math::bfloat) {
    plan.chunks = ceil_div(p.k, 8);
    plan.x = pack_values_as(p, plan);
    plan.w = PackAs::bfloat;
  } else {
    plan.chunks = ceil_div(p.k, 16);
    plan.x = pack_codes_as(p.x, 16);
    plan.w = pack_codes_as(p.w, 16);
  }

  const int64_t rows = plan.x == PackAs::bfloat_pair ? 2 * p.m : p.m;
  const Tile* tiles = plan.math == Math::decode ? kDecodeTiles : kGemmTiles;
  const auto blocks = [&](Tile tile) { return ceil_div(rows, tile.x_rows) * ceil_div(p.n, tile.w_rows); };
  const bool idle = rows <= kMayGemvRows && 2 * blocks(tiles[0]) < target.multiprocessors;
  if (plan.math != Math::e4m3_blocks && (rows <= kAlwaysGemvRows || idle)) {
    plan.kernel = Kernel::gemv;
    plan.large = rows > kGemvTiles[0].x_rows;
  } else if (suits_cutlass(p, plan, target)) {
    plan.kernel = Kernel::cutlass;
  } else {
    const bool exists = plan.math != Math::decode || is_light(p.w.layout.element.bits);
    plan.large = exists && rows > tiles[0].x_rows && 4 * blocks(tiles[1]) >= 3 * target.multiprocessors;
  }
  return plan;
}

}  // namespace qk::cuda
