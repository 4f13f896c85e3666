// Readers that take rows of w from global memory straight into mma fragments.
//
// A chunk is what one lane reads of one row at a time: see chunk_codes().
//
// A dot product may take its terms in any order. So lane 4g + t does not gather the words that the mma layout
// names: it reads chunk 4s + t of rows g, g + 8, ... in step s, as one vector, and the kernel gives it the
// same columns of x. Weights then need no repacking, shuffle or shared memory.
//
// A reader's `fetch` starts the loads of one `Chunks`. Once they are due, `prepare` readies them, and `word`
// gives the i-th word of a row's chunk as the tensor cores take it.
#pragma once

#include "cuda/gemm/mma.cuh"
#include "cuda/gemm/row_scale.cuh"
#include "cuda/gemm/tiles.cuh"

namespace qk::cuda {

constexpr int kQuad = 4;  // Lanes that share a row.

__device__ __forceinline__ uint32_t word_of(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// What was fetched, or zeros if it lay past the end of the row. Kernels call this before they fetch again,
// and it doubles as the copy out of the registers that loads land in. ptxas tracks all those loads with one
// counter, and would move a plain copy to where it waits for the next step as well.
template <class Words>
__device__ __forceinline__ Words masked(const Words& fetched, bool inside) {
  uint32_t words[sizeof(Words) / 4];
  memcpy(words, &fetched, sizeof(Words));
#pragma unroll
  for (uint32_t& word : words) word = ptx::keep_or_zero(word, inside);
  Words out;
  memcpy(&out, words, sizeof(Words));
  return out;
}

// The `index`-th of this lane's rows, counted from the tile's first. Rows past the edge repeat the last one,
// and their sums are never stored.
__device__ __forceinline__ uint32_t row_in_tile(const Operands& op, int64_t tile_row, int offset, int index) {
  const uint32_t last = min_of<int64_t>(op.w.rows - 1 - tile_row, INT32_MAX);
  return min_of<uint32_t>(offset + threadIdx.x % kWarpSize / kQuad + 8 * index, last);
}

// Codes that the tensor cores take as they are.
template <Math kMath>
struct Direct {
  using Core = Mma<kMath>;
  static constexpr int kXVectors = 1;  // In a chunk of x.
  static constexpr int kSharedBytes = 0;

  static __device__ __forceinline__ void build_tables(const Operands&, const TileOrigin&, int) {}

  template <int kRows>
  class Reader {
   public:
    struct Chunks {
      uint4 codes[kRows];
    };

    __device__ __forceinline__ Reader(const Operands& op, const TileOrigin& tile, int offset) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        rows_[r] = reinterpret_cast<const uint4*>(tile.w_data(op, row_in_tile(op, tile.w_row, offset, r)));
      }
    }

    __device__ __forceinline__ void fetch(uint32_t chunk, Chunks& to) const {
#pragma unroll
      for (int r = 0; r < kRows; ++r) to.codes[r] = ptx::load_once(rows_[r] + chunk);
    }

    __device__ __forceinline__ void prepare(const Chunks&) {}

    __device__ __forceinline__ uint32_t word(const Chunks& chunks, int row, int i) const {
      return word_of(chunks.codes[row], i);
    }

   private:
    const uint4* rows_[kRows];
  };
};

// Codes of any element type, decoded to bf16 through a table and multiplied by their scale.
//
// The table in shared memory maps a byte of 4-bit codes to two values, or a wider code to one. Each lane has
// its own copy, in its own bank, so look-ups never conflict. Every element but NF4 is exact in bf16.
//
// A byte scale is exact too, and comes from a second table. A scale for the whole row uses that table as
// well, indexed by the row. A wider block scale is split in two, so that a weight is rounded once. A zero
// point is subtracted before that, exactly, as the difference of two int8 fits bf16.
template <int kBits, Scales kScales>
struct Decoder {
  static constexpr bool kFloatScales = kScales != Scales::table, kGeneral = kScales == Scales::general;
  using Core = Mma<Math::decode>;
  static constexpr bool kLight = is_light(kBits, kScales);
  static constexpr int kCodes = chunk_codes(kBits);
  static constexpr int kWords = kCodes * kBits / 32;
  static constexpr int kXVectors = kCodes / 8;
  static constexpr int kEntryBytes = 4 * kWarpSize;
  static constexpr int kCodeTableBytes = 256 * kEntryBytes;
  static constexpr int kSharedBytes = kCodeTableBytes + 256 * sizeof(float);

  // For a tile of `rows` rows of w, at most 256. A barrier must follow.
  static __device__ __forceinline__ void build_tables(const Operands& op, const TileOrigin& tile, int rows) {
    const Quantized w = op.problem.w.matrix(tile.matrix);
#pragma unroll 1
    for (int i = threadIdx.x; i < 256; i += blockDim.x) {
      const float second = kBits == 4 ? code_value(i >> 4, w.layout.element) : 0.0f;
      const uint32_t entry = pack_pair<__nv_bfloat16>(code_value(i, w.layout.element), second);
#pragma unroll
      for (int j = 0; j < 8; ++j) shared_memory<uint4>()[8 * i + (i + j) % 8] = {entry, entry, entry, entry};
      if (kFloatScales || (!is_blocked(w.layout) && i >= rows)) continue;
      float scale = carried_part(row_scale(w, op.w.blocks, min_of(tile.w_row + i, op.w.rows - 1)));
      if (is_blocked(w.layout)) scale = multiplier<float>(i, w.layout, scale);
      shared_memory<float>()[kCodeTableBytes / 4 + i] = prescales_blocks(op) ? scale * kBlockPrescale : scale;
    }
  }

  template <int kRows>
  class Reader {
   public:
    struct Chunks {
      uint32_t codes[kRows][kWords];
      uint32_t scales[kGeneral ? 2 * kRows : kRows];  // The second half is zero points.
    };

    // The warp's rows start at `offset` within the tile.
    __device__ __forceinline__ Reader(const Operands& op, const TileOrigin& tile, int offset)
        : w_(op.w), layout_(op.problem.w.layout) {
      blocked_ = kFloatScales || is_blocked(layout_);
      halves_ = kParts == 2 && blocked_ && layout_.block_cols == 16;
      const int64_t tile_row = tile.w_row, first_scale = w_.blocks.at(tile_row, 0);
      const Quantized w = op.problem.w.matrix(tile.matrix);
      codes_ = tile.w_data(op, 0);
      scales_ = static_cast<const uint8_t*>(w.scale) + first_scale * scale_bytes();
      if (kGeneral && layout_.has_zero_point) zero_points_ = w.zero_point + first_scale;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t row = row_in_tile(op, tile_row, offset, r);
        code_offsets_[r] = row * static_cast<uint32_t>(w_.pitch);
        scale_offsets_[r] = blocked_ ? w_.blocks.at(tile_row + row, 0) - first_scale : row;
      }
      // For sm_120, nvcc 12.8 would keep what these are made of instead, in 64 bits each, and spill.
      if (compiled_arch() >= 120) {
        codes_ = pinned(codes_);
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          code_offsets_[r] = pinned(code_offsets_[r]), scale_offsets_[r] = pinned(scale_offsets_[r]);
      }
    }

    __device__ __forceinline__ void fetch(uint32_t chunk, Chunks& to) const {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint8_t* from = codes_ + (code_offsets_[r] + chunk * kWords * 4);
        uint32_t* words = to.codes[r];
        if constexpr (kBits == 6) {
#pragma unroll
          for (int i = 0; i < 3; ++i) {
            const uint2 v = __ldg(reinterpret_cast<const uint2*>(from) + i);
            words[2 * i] = v.x, words[2 * i + 1] = v.y;
          }
        } else {
          const uint4 v = ptx::load_once(from);
          words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
        }
      }
      if constexpr (kGeneral) {
        fetch_general(w_.blocks.at(0, chunk * kCodes), to);
      } else if (halves_) {
        fetch_scales<uint16_t>(2 * chunk, to);
      } else if (blocked_) {
        fetch_scales<Scale>(w_.blocks.at(0, chunk * kCodes), to);
      } else {
#pragma unroll
        for (int r = 0; r < kRows; ++r) to.scales[r] = scale_offsets_[r];
      }
    }

    __device__ __forceinline__ void prepare(const Chunks& chunks) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t stored = chunks.scales[r];
        if constexpr (kFloatScales) {
          const float scale = (kGeneral ? ratio_of(stored) : bit_cast<float>(stored)) * kBlockPrescale;
          factors_[r][0] = bits_of(scale);
          factors_[r][1] = bits_of(scale - bit_cast<float>(factors_[r][0] & 0xFFFF0000u));
          if constexpr (kGeneral) {
            const float zero_point = static_cast<int32_t>(chunks.scales[kRows + r]);
            factors_[r][1] = __byte_perm(bits_of(-zero_point), factors_[r][1], 0x7632);
          }
        } else {
#pragma unroll
          for (int part = 0; part < kParts; ++part) {
            const uint32_t pick = halves_ ? 4 << 8 * part : 4;
            factors_[r][part] = ptx::load_shared(ptx::dot_bytes(stored, pick, tables() + kCodeTableBytes));
          }
        }
      }
    }

    __device__ __forceinline__ uint32_t word(const Chunks& chunks, int row, int i) const {
      constexpr uint32_t kNothing = 0x80008000u;  // Two negative zeros.
      const uint32_t* words = chunks.codes[row];
      constexpr uint32_t kOnes = 0x3F803F80u;
      uint32_t pair =
          kBits == 4 ? look_up(words, i) : look_up(words, 2 * i) + (look_up(words, 2 * i + 1) << 16);
      if (!kFloatScales) return ptx::fma_bfloat2(pair, high_twice(factors_[row][i / 8]), kNothing);
      if (kGeneral) pair = ptx::fma_bfloat2(pair, kOnes, low_twice(factors_[row][1]));
      const uint32_t rest = ptx::fma_bfloat2(pair, high_twice(factors_[row][1]), kNothing);
      return ptx::fma_bfloat2(pair, high_twice(factors_[row][0]), rest);
    }

    // Moves the codes for vector j + 1 of x to the front, where vector j's were: for a loop that is not
    // unrolled.
    __device__ __forceinline__ void shift(Chunks& chunks, int j) {
      constexpr int kWhole = kBits / 4, kRest = 8 * kBits % 32;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        uint32_t* words = chunks.codes[r];
#pragma unroll
        for (int i = 0; i + kWhole < kWords; ++i) {
          const uint64_t above = i + kWhole + 1 < kWords ? words[i + kWhole + 1] : 0;
          words[i] = (above << 32 | words[i + kWhole]) >> kRest;
        }
        if (kParts == 2 && j == 1) factors_[r][0] = factors_[r][1];
      }
    }

   private:
    using Scale = std::conditional_t<kFloatScales, uint32_t, uint8_t>;
    static constexpr int kParts = kFloatScales ? 1 : kCodes / 16;  // Of a chunk, that may differ in scale.

    __device__ __forceinline__ int scale_bytes() const {
      return kGeneral ? layout_.scale.bytes() : sizeof(Scale);
    }

    // can_decode() has seen that the type is fp16, or the upper bits of an fp32.
    __device__ __forceinline__ float ratio_of(uint32_t stored) const {
      const Element& type = layout_.scale.code;
      return has_fp32_exponent(type) ? bit_cast<float>(stored << (32 - type.bits))
                                     : __half2float(__ushort_as_half(stored));
    }

    // These cost no instruction: the multiplier can pick a half.
    static __device__ __forceinline__ uint32_t low_twice(uint32_t word) {
      return __byte_perm(word, 0, 0x1010);
    }

    static __device__ __forceinline__ uint32_t high_twice(uint32_t word) {
      return __byte_perm(word, 0, 0x3232);
    }

    static __device__ __forceinline__ uint32_t tables() {
      return ptx::shared_address(shared_memory<uint8_t>());
    }

    static __device__ __forceinline__ uint32_t look_up(const uint32_t* words, int index) {
      const uint32_t bank = tables() + threadIdx.x % kWarpSize * 4;
      if constexpr (kBits == 6) {
        const int word = 6 * index / 32, shift = 6 * index % 32;
        const uint32_t above = shift > 26 ? words[word + 1] << (32 - shift) : 0;
        return ptx::load_shared(((words[word] >> shift | above) & 63) * kEntryBytes + bank);
      } else {
        // One instruction picks the byte, multiplies it and adds.
        return ptx::load_shared(
            ptx::dot_bytes(words[index / 4], uint32_t{kEntryBytes} << index % 4 * 8, bank));
      }
    }

    template <class T>
    __device__ __forceinline__ void fetch_scales(uint32_t block, Chunks& to) const {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        to.scales[r] =
            __ldg(reinterpret_cast<const T*>(scales_ + (scale_offsets_[r] + block) * sizeof(Scale)));
      }
    }

    __device__ __forceinline__ void fetch_general(uint32_t block, Chunks& to) const {
      const uint32_t bytes = scale_bytes();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t index = scale_offsets_[r] + block;
        const uint8_t* from = scales_ + index * bytes;
        to.scales[r] = bytes == 2 ? __ldg(reinterpret_cast<const uint16_t*>(from))
                                  : __ldg(reinterpret_cast<const uint32_t*>(from));
        to.scales[kRows + r] = layout_.has_zero_point ? __ldg(zero_points_ + index) : 0;
      }
    }

    const Operand& w_;
    const Layout& layout_;
    const uint8_t *codes_, *scales_;
    const int8_t* zero_points_ = nullptr;
    uint32_t code_offsets_[kRows], scale_offsets_[kRows];
    bool blocked_, halves_;
    // In the high halves: the scale of each part, or the two terms of one. The last low half is minus the
    // zero point.
    uint32_t factors_[kRows][2];
  };
};

// The `a` of two instructions: rows 2 * tile and 2 * tile + 1 of the reader, against vector `j` of x's chunk.
template <class Reader>
__device__ __forceinline__ void fragments(const Reader& reader, const typename Reader::Chunks& chunks,
                                          int tile, int j, uint32_t (&a)[2][4]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = reader.word(chunks, 2 * tile + i % 2, 4 * j + i / 2);
}

// Calls `f` with the decoder of a layout that can_decode() accepts.
template <class F>
void with_decoder(const Layout& layout, F f) {
  if (layout.element.bits == 6) return f(Decoder<6, Scales::table>{});
  const auto of_width = [&](auto bits) {
    const Scales scales = scales_of(layout);
    if (scales == Scales::table) return f(Decoder<bits.value, Scales::table>{});
    if (scales == Scales::fp32) return f(Decoder<bits.value, Scales::fp32>{});
    f(Decoder<bits.value, Scales::general>{});
  };
  layout.element.bits == 4 ? of_width(std::integral_constant<int, 4>{})
                           : of_width(std::integral_constant<int, 8>{});
}

}  // namespace qk::cuda
