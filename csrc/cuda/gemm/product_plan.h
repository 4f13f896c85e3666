// Which kernel multiplies a product, and how its operands must be packed first.
//
// This is a pure function of shapes, formats, the alignment of pointers and the target. It needs no CUDA.
#pragma once

#include "problems/product.h"

namespace qk::cuda {

struct Target {
  int arch;  // Of the code that will run, such as 89. An sm_80 build on a newer card counts as 80.
  int multiprocessors;
  bool cutlass;  // The sm_90a kernels are built and run here.
};

enum class Kernel : int32_t {
  gemv,     // Few rows: gemv.cu.
  gemm,     // Any shape: gemm.cu, or gemm_decode.cu when decoding.
  cutlass,  // gemm_cutlass_sm90a.cu.
};

// What the tensor cores multiply.
enum class Math : int32_t {
  int8,
  e4m3,
  e5m2,
  e4m3_blocks,  // With fp32 scales that change along k.
  decode,       // x in bf16, and w's codes turned into bf16 in registers.
  bfloat,       // Both packed as bf16, because w's blocks suit no decoder.
};

// What pack.cu writes to scratch in place of an operand.
enum class PackAs : int32_t {
  none,
  copy,         // The same codes, in aligned and padded rows.
  bfloat,       // One bf16 for each value.
  bfloat_pair,  // Two: row r becomes rows 2r and 2r + 1, whose sum has 16 bits of each value.
};

struct Plan {
  Kernel kernel;
  Math math;
  PackAs x, w;
  bool large;   // The larger of the kernel's two tiles.
  int x_chunk;  // The bytes of a row that a thread reads at a time. Rows are a whole number of chunks.
  int w_chunk;
  int64_t chunks;
};

// A tile's rows of x and of w, indexed by Plan::large.
struct Tile {
  int x_rows, w_rows;
};
constexpr Tile kGemvTiles[2] = {{8, 32}, {16, 64}};
constexpr Tile kGemmTiles[2] = {{64, 64}, {128, 128}};
constexpr Tile kDecodeTiles[2] = {{64, 128}, {128, 256}};

// Bytes of a row in one stage of gemm.cu.
constexpr int kStageBytes = 64;

// Codes in a decoder's chunk: 16 bytes of them, or 24 for 6-bit codes.
QK_INLINE constexpr int chunk_codes(int bits) { return bits == 8 ? 16 : 32; }

// How a decoder gets its scales.
enum class Scales : int32_t {
  table,    // Bytes, or one for the row, through a table.
  fp32,     // Blocks of fp32.
  general,  // Any ratio, with or without zero points.
};

// Whether a decoder leaves registers for the large tile, and for the gemv kernel to split fp16 x itself,
// which saves generation a launch.
QK_INLINE constexpr bool is_light(int bits) { return bits != 6; }

// Whether scales change along k, so that the epilogue alone cannot apply them.
QK_INLINE constexpr bool is_blocked(const Layout& layout) { return layout.col_blocks != 1; }

QK_INLINE constexpr Scales scales_of(const Layout& layout) {
  if (layout.has_zero_point) return Scales::general;
  if (!is_blocked(layout) || layout.scale.bytes() == 1) return Scales::table;
  return layout.scale.is_fp32() ? Scales::fp32 : Scales::general;
}

Plan plan_product(const Product& problem, const Target& target);

}  // namespace qk::cuda
