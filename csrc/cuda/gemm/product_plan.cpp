#include "cuda/gemm/product_plan.h"

#include <algorithm>
#include <optional>

#include "cuda/common/device.h"
#include "formats/scale.h"

namespace qk::cuda {
namespace {

constexpr int64_t kGemvRows = kGemvTiles[1].x_rows;

// A decoder keeps 32-bit offsets within a tile of up to 128 rows.
constexpr int64_t kDecodeColsLimit = 1 << 24;

// The limits of decoding w to scratch for cuBLAS follow from data sheets. It moves 2.5 bytes for each weight,
// which cuBLAS makes up for at about this many rows: sooner where it has instructions that we do not use.
constexpr int64_t cublas_rows(int arch) { return arch / 10 == 9 || arch / 10 == 10 ? 256 : 512; }
// Sums that pass through memory cost 8 more bytes for each result, which it makes up for at about this k.
constexpr int64_t kCublasSumsCols = 1024;
// For w, and again for the sums. That is room for the largest layers of a 70B Llama, but not for its head.
constexpr int64_t kCublasScratchBytes = 512 << 20;

// With a shorter stretch of k, a block would spend its time on starting and on its partial sums.
constexpr int64_t kLeastSplitCols = 256;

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

bool has_light_decoder(const Layout& layout) { return is_light(layout.element.bits, scales_of(layout)); }

bool suits_int4(const Quantized& w) {
  const Layout& layout = w.layout;
  return layout.element == integer_element(4) && layout.scale.kind == ScaleKind::ratio && can_decode(w) &&
         (!is_blocked(layout) || (layout.block_cols & (layout.block_cols - 1)) == 0);
}

bool both_are(const Product& p, const Element& element) {
  return p.x_is_quantized && p.x.layout.element == element && p.w.layout.element == element;
}

// `rows` is how many of x meet one weight.
Math math_of(const Product& p, int64_t rows, const Target& target) {
  if (is_exact_int8(p)) return Math::int8;
  const Layout &x = p.x.layout, &w = p.w.layout;
  if (target.arch >= 89 && (both_are(p, kE4m3) || both_are(p, kE5m2))) {
    const auto scales_whole_sums = [](const Layout& layout) {
      return layout.scale.is_fp32() && (!is_blocked(layout) || layout.block_cols % kShortSumTerms == 0);
    };
    if (!is_blocked(x) && !is_blocked(w)) return w.element == kE4m3 ? Math::e4m3 : Math::e5m2;
    if (w.element == kE4m3 && 2 * rows > kGemvRows && scales_whole_sums(x) && scales_whole_sums(w))
      return Math::e4m3_blocks;
  }
  return suits_int4(p.w) ? Math::int4 : can_decode(p.w) ? Math::decode : Math::bfloat;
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

PackAs pack_values_as(const Product& p, int64_t rows, const Plan& plan) {
  if (p.x_is_quantized) return fits_bfloat(p.x.layout) ? PackAs::bfloat : PackAs::bfloat_pair;
  const bool in_place = is_aligned(p.x_dense.data, 16) && 2 * p.k % plan.x_chunk == 0;
  if (p.x_dense.dtype == DType::bfloat16) return in_place ? PackAs::none : PackAs::bfloat;
  const bool splits = plan.math == Math::decode && rows <= kGemvRows && has_light_decoder(p.w.layout);
  const bool takes_half = splits || plan.math == Math::int4 || plan.math == Math::half;
  return in_place && p.x_dense.dtype == DType::float16 && takes_half ? PackAs::none : PackAs::bfloat_pair;
}

// The part of a plan that follows from its math.
Plan operands_for(const Product& p, int64_t rows, Math math) {
  Plan plan{Kernel::gemm, math, PackAs::none, PackAs::none, 16, 16};
  const int bits = p.w.layout.element.bits;
  if (math == Math::decode || math == Math::int4) {
    const int codes = chunk_codes(bits);
    plan.x_chunk = 2 * codes;
    plan.w_chunk = codes * bits / 8;
    plan.chunks = ceil_div(p.k, codes);
    plan.x = pack_values_as(p, rows, plan);
    plan.w = pack_codes_as(p.w, plan.w_chunk);
  } else if (math == Math::bfloat || math == Math::half) {
    plan.chunks = ceil_div(p.k, 8);
    plan.x = pack_values_as(p, rows, plan);
    plan.w = math == Math::half ? PackAs::half : PackAs::bfloat;
  } else {
    plan.chunks = ceil_div(p.k * bits, 128);
    plan.x = pack_codes_as(p.x, 16);
    plan.w = pack_codes_as(p.w, 16);
  }
  plan.splits = 1;
  plan.split_chunks = plan.chunks;
  return plan;
}

// ---- CUTLASS

bool suits_a_library(const Product& p) {
  const auto fits = [](int64_t size) { return size <= INT32_MAX / 4; };
  return p.k != 0 && fits(p.m) && fits(p.n) && fits(p.k) && p.out_dtype != DType::int32;
}

bool has_vector_rows(const Product& p) {
  return is_aligned(p.out, 16) && p.n * size_of(p.out_dtype) % 16 == 0;
}

bool has_blocks(const Layout& layout, int64_t rows, int64_t cols) {
  return !layout.has_zero_point && is_blocked(layout) && layout.block_cols == cols &&
         (layout.block_rows == rows || (layout.row_blocks == 1 && layout.rows <= rows));
}

// The epilogue broadcasts an fp32 vector or one fp32.
bool has_plain_scales(const Layout& layout) {
  return layout.scale.is_fp32() && !is_blocked(layout) && (layout.block_rows == 1 || layout.row_blocks == 1);
}

std::optional<Plan> plan_cutlass(const Product& p, int64_t groups, const Target& target) {
  // TMA needs rows of 16 bytes.
  if (p.m <= kGemvRows || !suits_a_library(p) || (p.bias.data != nullptr && p.bias.dtype != p.out_dtype) ||
      !has_vector_rows(p)) {
    return std::nullopt;
  }
  std::optional<Plan> chosen;
  const auto offer = [&](bool suits, Library kernel, Math math) {
    if (chosen || !suits || (target.library & set_of(kernel)) == 0) return;
    Plan plan = operands_for(p, p.m, math);
    if (groups != 0 && plan.w != PackAs::none) return;
    plan.kernel = Kernel::cutlass;
    plan.library = kernel;
    plan.tile = {INT32_MAX, INT32_MAX};
    plan.x_tiles = std::clamp<int64_t>(groups, 1, p.m);
    chosen = plan;
  };

  const Layout &x = p.x.layout, &w = p.w.layout;
  const bool plain = p.x_is_quantized && has_plain_scales(x) && has_plain_scales(w);
  const bool int8 = plain && is_exact_int8(p), e4m3 = plain && both_are(p, kE4m3);
  const bool e4m3_blocks = both_are(p, kE4m3) && x.scale.is_fp32() && w.scale.is_fp32() &&
                           has_blocks(x, 1, kShortSumTerms) && has_blocks(w, 128, kShortSumTerms);
  // Up to here our own kernels read w once, and can split k.
  const bool many = p.m > kGemmTiles[0].x_rows;
  if (p.out_dtype == DType::float32) {
    offer(groups == 0 && many && int8, Library::int8_to_fp32, Math::int8);
    offer(groups == 0 && many && e4m3, Library::e4m3_to_fp32, Math::e4m3);
    return chosen;
  }
  if (groups != 0) {
    const bool fills_tiles = p.m > 32 * groups;  // A quarter of each, on average.
    offer(fills_tiles && int8, Library::grouped_int8, Math::int8);
    offer(fills_tiles && e4m3, Library::grouped_e4m3, Math::e4m3);
    offer(fills_tiles && e4m3_blocks, Library::grouped_e4m3_blocks, Math::e4m3_blocks);
    return chosen;
  }

  const auto fills_card = [&](Tile tile) {
    return 4 * ceil_div(p.m, tile.x_rows) * ceil_div(p.n, tile.w_rows) >= 3 * target.multiprocessors;
  };
  const bool few_rows = many ? p.m <= 128 && !fills_card({128, 128}) : fills_card(kCutlassFewRowsTile);
  offer(few_rows && int8, Library::int8_few_rows, Math::int8);
  offer(few_rows && e4m3, Library::e4m3_few_rows, Math::e4m3);
  offer(many && int8, Library::int8, Math::int8);
  offer(many && e4m3, Library::e4m3, Math::e4m3);
  offer(many && e4m3_blocks, Library::e4m3_blocks, Math::e4m3_blocks);

  // With k a multiple of 32, no byte holds a code of the row and one of its padding.
  const auto block_scaled = [&](const Element& element, int64_t cols, ScaleKind kind) {
    return many && p.k % 32 == 0 && both_are(p, element) && has_blocks(x, 1, cols) &&
           has_blocks(w, 1, cols) && x.scale.kind == kind && w.scale.kind == kind;
  };
  offer(block_scaled(kE2m1, 16, ScaleKind::two_level), Library::nvfp4, Math::block_scaled);
  offer(block_scaled(kE2m1, 32, ScaleKind::power_of_two), Library::mxfp4, Math::block_scaled);
  offer(block_scaled(kE4m3, 32, ScaleKind::power_of_two), Library::mxfp8, Math::block_scaled);
  return chosen;
}

// ---- cuBLAS

// Such a value is a multiple of fp16's least subnormal, so fp16 holds it to 11 bits unless it is too large.
bool dequantizes_to_half(const Layout& layout) {
  return layout.scale == kFp16Scale && layout.element.kind == ElementKind::integer;
}

// Whether fp16 holds each value to 11 bits, less a factor for its row. Other block scales could leave a part
// of a row among fp16's subnormals.
bool packs_to_half(const Layout& layout) {
  return !is_blocked(layout) || (layout.scale.is_two_level() && layout.element == kE2m1);
}

std::optional<Plan> plan_cublas(const Product& p, int64_t groups, const Target& target) {
  if (groups != 0 || p.m <= cublas_rows(target.arch) || !suits_a_library(p) || p.k % 8 != 0 ||
      2 * p.n * p.k > kCublasScratchBytes) {
    return std::nullopt;
  }
  // Our kernels for int8 and FP8 on both sides have tensor cores of twice the speed.
  const Math own = math_of(p, p.m, target);
  if (own != Math::decode && own != Math::int4 && own != Math::bfloat) return std::nullopt;

  const Layout& w = p.w.layout;
  const bool x_is_half =
      !p.x_is_quantized && p.x_dense.dtype == DType::float16 && is_aligned(p.x_dense.data, 16);
  const bool half = x_is_half && (dequantizes_to_half(w) || packs_to_half(w));
  // As pairs of bf16, x would be twice the work that it is for gemm_int4.
  if (x_is_half && !half && own == Math::int4) return std::nullopt;

  Plan plan = operands_for(p, p.m, half ? Math::half : Math::bfloat);
  plan.kernel = Kernel::cublas;
  plan.library = half ? Library::cublas_half : Library::cublas_bfloat;
  if (!half || dequantizes_to_half(w)) plan.w = PackAs::dequantized;
  const bool plain_bias =
      p.bias.data == nullptr || (p.bias.dtype == p.out_dtype && is_aligned(p.bias.data, 16));
  plan.leaves_sums = plan.x != PackAs::none || plan.w != PackAs::dequantized ||
                     p.out_dtype != p.x_dense.dtype || p.activation != Activation::none || !plain_bias ||
                     !has_vector_rows(p);
  if ((target.library & set_of(plan.library)) == 0 ||
      (plan.leaves_sums && (p.k < kCublasSumsCols || 4 * p.m * p.n > kCublasScratchBytes))) {
    return std::nullopt;
  }
  plan.tile = kGemmTiles[0];  // For add_splits.cu.
  plan.x_tiles = ceil_div((plan.x == PackAs::bfloat_pair ? 2 : 1) * p.m, plan.tile.x_rows);
  return plan;
}

// ---- Our own kernels

int64_t x_tiles_of(int64_t packed_rows, int64_t groups, int tile_rows) {
  if (groups == 0) return ceil_div(packed_rows, tile_rows);
  // Each group that has rows may end in a tile of one.
  return (packed_rows + std::min(groups, packed_rows) * (tile_rows - 1)) / tile_rows;
}

// Where tiles alone would leave the card short of eight warps on each multiprocessor, splits k among as many
// blocks as run at once.
void split_k(Plan& plan, int64_t k, int64_t tiles, int warps, int resident, int multiprocessors) {
  if (10 * tiles * warps >= 9 * 8 * multiprocessors || k == 0) return;
  const int64_t splits = std::min(resident * multiprocessors / tiles, k / kLeastSplitCols);
  if (splits <= 1) return;
  const int step_chunks = plan.math == Math::decode || plan.math == Math::int4 ? 4 : 8;
  plan.split_chunks = round_up(ceil_div(plan.chunks, splits), step_chunks);
  plan.splits = ceil_div(plan.chunks, plan.split_chunks);
  plan.leaves_sums = plan.splits > 1;
}

}  // namespace

Plan plan_product(const Product& p, int64_t groups, const Target& target) {
  if (const auto plan = plan_cutlass(p, groups, target)) return *plan;
  if (const auto plan = plan_cublas(p, groups, target)) return *plan;

  // Experts' shares are uneven, so their tiles have room for twice the mean.
  const int64_t expected = groups == 0 ? p.m : std::min(p.m, 2 * ceil_div(p.m, groups));
  Plan plan = operands_for(p, expected, math_of(p, expected, target));
  if (groups != 0 && plan.w != PackAs::none) {
    plan.kernel = Kernel::grouped;  // Packing would read the experts that have no rows too.
    return plan;
  }
  const int packing = plan.x == PackAs::bfloat_pair ? 2 : 1;
  const int64_t rows = packing * expected;
  const auto tiles = [&](Tile tile) {
    return x_tiles_of(packing * p.m, groups, tile.x_rows) * ceil_div(p.n, tile.w_rows);
  };

  int warps, resident = 2;
  if (plan.math == Math::int4) {
    plan.tile = kInt4Tiles[(rows > 8) + (rows > 16) + (rows > 32)];
    warps = 4;
    resident = int4_resident(plan.tile.x_rows);
  } else if (rows <= kGemvRows && plan.math != Math::e4m3_blocks) {
    plan.kernel = Kernel::gemv;
    plan.tile = kGemvTiles[rows > kGemvTiles[0].x_rows];
    warps = 8;
    resident = rows > kGemvTiles[0].x_rows ? 1 : 2;
  } else {
    const Tile* sizes = plan.math == Math::decode ? kDecodeTiles : kGemmTiles;
    const bool exists = plan.math != Math::decode || has_light_decoder(p.w.layout);
    // Up to 64 rows of x, even as pairs, meet w in one tile.
    const bool worthwhile = expected <= sizes[0].x_rows || 4 * tiles(sizes[1]) >= 3 * target.multiprocessors;
    const bool large = exists && rows > sizes[0].x_rows && worthwhile;
    plan.tile = sizes[large];
    warps = large && plan.math != Math::decode ? 8 : 4;
    resident = 8 / warps;  // Enough for eight warps, though a second block of eight may fit.
  }
  plan.x_tiles = x_tiles_of(packing * p.m, groups, plan.tile.x_rows);
  split_k(plan, p.k, tiles(plan.tile), warps, resident, target.multiprocessors);
  return plan;
}

}  // namespace qk::cuda
