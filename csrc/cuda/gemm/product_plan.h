// Which kernel multiplies a product, and how its operands must be packed first.
//
// This is a pure function of shapes, formats, the alignment of pointers and the target. It needs no CUDA.
#pragma once

#include "problems/product.h"

namespace qk::cuda {

// The kernels from NVIDIA's libraries, which cannot be emulated.
enum class Library : int32_t {
  // Those in csrc/cuda/cutlass. Each architecture has some of them. They write fp16 or bf16, unless their
  // name
  // says otherwise.
  int8,
  e4m3,
  int8_to_fp32,
  e4m3_to_fp32,
  int8_few_rows,
  e4m3_few_rows,
  e4m3_blocks,
  grouped_int8,
  grouped_e4m3,
  grouped_e4m3_blocks,
  nvfp4,
  mxfp4,
  mxfp8,
  // cuBLAS's products of bf16 and of fp16, on any card.
  cublas_bfloat,
  cublas_half,
};
constexpr int kLibraryKernels = static_cast<int>(Library::cublas_half) + 1;

using LibrarySet = uint32_t;
constexpr LibrarySet set_of(Library kernel) { return LibrarySet{1} << static_cast<int>(kernel); }
constexpr LibrarySet kCublasKernels = set_of(Library::cublas_bfloat) | set_of(Library::cublas_half);

struct Target {
  int arch;  // Of the code that will run, such as 89. An sm_80 build on a newer card counts as 80.
  int multiprocessors;
  LibrarySet library;  // Those that may be chosen.
};

enum class Kernel : int32_t {
  gemv,     // Up to 16 rows: gemv.cu.
  gemm,     // gemm.cu, or gemm_decode.cu or gemm_int4.cu if the math says so.
  cutlass,  // The one that Plan::library names.
  cublas,   // cublas.cu, once w is decoded to scratch.
  grouped,  // gemm_grouped.cu, for experts that would have to be packed.
};

// What the tensor cores multiply.
enum class Math : int32_t {
  int8,
  e4m3,
  e5m2,
  e4m3_blocks,   // With fp32 scales that change along k.
  decode,        // x in bf16, and w's codes turned into bf16 in registers, through a table.
  bfloat,        // Both in bf16, with w packed.
  int4,          // x in bf16 or fp16, and w's 4-bit integers turned into the same by bit operations.
  half,          // Both in fp16, with w packed.
  block_scaled,  // MX or NVFP4 codes, with scales that the tensor cores apply.
};

// Of the operands, if they are 16-bit floats.
QK_INLINE constexpr DType dtype_of(Math math) {
  return math == Math::half ? DType::float16 : DType::bfloat16;
}

// What is written to scratch in place of an operand: by pack.cu, but for the last.
enum class PackAs : int32_t {
  none,
  copy,         // The same codes, in aligned and padded rows.
  bfloat,       // One bf16 for each value.
  bfloat_pair,  // Two: row r becomes rows 2r and 2r + 1, whose sum has 16 bits of each value.
  half,         // One fp16 for each value.
  dequantized,  // The values themselves, rounded to the math's 16 bits. The others leave a factor for each
                // row.
};

// A tile's rows of x and of w.
struct Tile {
  int x_rows, w_rows;
};

struct Plan {
  Kernel kernel;
  Math math;
  PackAs x, w;
  int x_chunk;  // The bytes of a row that a thread reads at a time. Rows are a whole number of chunks.
  int w_chunk;
  int64_t chunks;
  Tile tile;        // Under CUTLASS, a tile of x is a whole group.
  int64_t x_tiles;  // With groups, as many as any offsets could need.
  // The thread blocks that share a tile, each with its own stretch of k.
  int splits;
  uint32_t split_chunks;
  Library library;
  // Whether the product leaves fp32 sums in scratch, for add_splits.cu to finish.
  bool leaves_sums;
};

constexpr bool uses_library(const Plan& plan) {
  return plan.kernel == Kernel::cutlass || plan.kernel == Kernel::cublas;
}

// Each kernel's tiles, smallest first.
constexpr Tile kGemvTiles[] = {{8, 32}, {16, 64}};
constexpr Tile kGemmTiles[] = {{64, 64}, {128, 128}};
constexpr Tile kDecodeTiles[] = {{64, 128}, {128, 128}};
constexpr Tile kInt4Tiles[] = {{8, 128}, {16, 128}, {32, 128}, {64, 128}};
constexpr Tile kCutlassFewRowsTile = {64, 32};

// The blocks of gemm_int4.cu that a multiprocessor has registers for.
QK_INLINE constexpr int int4_resident(int x_rows) { return x_rows == 8 ? 4 : x_rows == 16 ? 3 : 2; }

// The products that an FP8 tensor core adds up before its sum goes into an fp32 one.
constexpr int kShortSumTerms = 128;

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
QK_INLINE constexpr bool is_light(int bits, Scales scales) {
  return bits == 8 || (bits == 4 && scales != Scales::general);
}

// Whether scales change along k, so that the epilogue alone cannot apply them.
QK_INLINE constexpr bool is_blocked(const Layout& layout) { return layout.col_blocks != 1; }

QK_INLINE constexpr Scales scales_of(const Layout& layout) {
  if (layout.has_zero_point) return Scales::general;
  if (!is_blocked(layout) || layout.scale.bytes() == 1) return Scales::table;
  return layout.scale.is_fp32() ? Scales::fp32 : Scales::general;
}

// `groups` is 0 for a product with one weight.
Plan plan_product(const Product& problem, int64_t groups, const Target& target);

}  // namespace qk::cuda
