// ModelOpt's extensions. compat/modelopt/problems.h has the arithmetic.
#pragma once

#include "compat/modelopt/problems.h"
#include "cpu/cast/encode.h"
#include "cpu/runtime/elementwise.h"

namespace qk::cpu {
namespace {

// Walks elements of which each `run` share an entry: element i has entries[i / run % count].
class Runs {
 public:
  QK_INLINE Runs(const float* entries, int64_t count, int64_t run, int64_t first)
      : entries_(entries), count_(count), run_(run), index_(first / run % count), left_(run - first % run) {}

  // The next vector's entries. `length` becomes the number of elements, in whole vectors, that they serve.
  QK_INLINE F next(int64_t& length) {
    F lanes;
    length = kLanes;
    if (left_ >= kLanes) {
      lanes = splat<F>(entries_[index_]);
      length = left_ / kLanes * kLanes;
      skip(length);
    } else if (run_ == 1 && index_ + kLanes <= count_) {
      lanes = load<F>(entries_ + index_);
      index_ += kLanes - 1;
      skip(1);
    } else {
      float each[kLanes];
      for (float& entry : each) entry = entries_[index_], skip(1);
      lanes = load<F>(each);
    }
    return lanes;
  }

 private:
  QK_INLINE void skip(int64_t elements) {
    if ((left_ -= elements) > 0) return;
    left_ = run_;
    index_ = index_ + 1 == count_ ? 0 : index_ + 1;
  }

  const float* entries_;
  int64_t count_, run_, index_, left_;
};

template <bool kIsE4m3>
void fake_cast(const modelopt::FakeCast p, int64_t i, int64_t end) {
  Runs amax(p.amax, p.amax_count, p.run, i);
  for (int64_t length; i < end;) {
    const F entries = amax.next(length);
    const modelopt::Factors<F> factors = kIsE4m3 ? e4m3_factors(entries, p) : integer_factors(entries, p);
    for (const int64_t stop = std::min(end, i + length); i < stop; i += kLanes) {
      const F x = read_vector(p.x, i, end);
      write_vector(p.out, p.x.dtype, i, end,
                   kIsE4m3 ? fake_e4m3(x, factors, p) : fake_integer(x, factors, p));
    }
  }
}

void fake_cast_any(const modelopt::FakeCast p, int64_t i, int64_t end) {
  p.is_e4m3 ? fake_cast<true>(p, i, end) : fake_cast<false>(p, i, end);
}

// ---- INT4 and NF4

constexpr Codebook kShortNf4 = modelopt::short_nf4_codebook();

struct RoundTo {
  DType dtype;
  QK_INLINE F operator()(F values) const { return rounded_to(dtype, values); }
};

void pack_nibbles(const modelopt::Pack p, int64_t i, int64_t end) {
  const Nf4Encoder nf4(kShortNf4);
  const RoundTo narrow{p.x.dtype};
  Runs scales(p.scales, p.count / p.block, p.block, i);
  for (int64_t length; i < end;) {
    const F scale = scales.next(length);
    for (const int64_t stop = std::min(end, i + length); i < stop; i += kLanes) {
      const F x = read_vector(p.x, i, end);
      const I codes = p.is_nf4 ? nf4.encode(narrow(x / scale)) : modelopt::encode_int4(x, scale, narrow);
      uint8_t bytes[kLanes];
      store_u8(bytes, alternate_lanes<0>(codes, codes) << 4 | alternate_lanes<1>(codes, codes));
      copy_up_to<kLanes / 2>(p.data + (i >> 1), bytes, (end - i) >> 1);
    }
  }
}

void unpack_nibbles(const modelopt::Unpack p, int64_t i, int64_t end) {
  // Exactly a vector's codes: reading back a wider word than was copied in would stall.
  using Word =
      std::conditional_t<kLanes == 16, uint64_t, std::conditional_t<kLanes == 8, uint32_t, uint16_t>>;
  constexpr Word kLowNibbles = static_cast<Word>(0x0F0F0F0F0F0F0F0F);
  Table nf4 = load<Table>(kShortNf4.value);
  for (F& part : nf4.part) part = rounded_to(DType::bfloat16, part);
  Runs scales(p.scales, p.count / p.block, p.block, i);
  for (int64_t length; i < end;) {
    const F entries = scales.next(length);
    const F scale = p.is_nf4 ? rounded_to(DType::bfloat16, entries) : entries;
    for (const int64_t stop = std::min(end, i + length); i < stop; i += kLanes) {
      Word bytes = 0;
      copy_up_to<kLanes / 2>(&bytes, p.data + (i >> 1), (end - i) >> 1);
      const Word low_first = (bytes & kLowNibbles) << 4 | (bytes >> 4 & kLowNibbles);
      const I codes = load_u4(offset(&low_first, 0));
      const F values = p.is_nf4 ? lookup(nf4, codes) * scale : modelopt::decode_int4(codes, scale);
      write_vector(p.out, p.out_dtype, i, end, values);
    }
  }
}

// ---- Blocks. A group is kLanes blocks of a row, so that their scales make one vector.

constexpr int kSmallestBlock = 8, kLargestBlock = 32;

QK_INLINE I group_maxima(const float* x, int block) {
  I sizes[std::max(kLanes, kSmallestBlock)] = {};
  if (kLanes > kSmallestBlock && block < kLanes) {
    QK_UNROLL
    for (int j = 0; j < kSmallestBlock; ++j) sizes[j] = modelopt::counted_magnitude(load<F>(x + j * kLanes));
    return reduce_halves<Max>(sizes);
  }
  for (int i = 0; i < block; i += kLanes) {
    QK_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      sizes[j] = max_of(sizes[j], modelopt::counted_magnitude(load<F>(x + j * block + i)));
    }
  }
  return reduce_each<Max>(sizes);
}

// For the vector that starts in the block of entries[0]. It may hold two blocks.
QK_INLINE F block_entries(const float* entries, int block) {
  if (kLanes <= kSmallestBlock || block >= kLanes) return splat<F>(entries[0]);
  const I lanes = lane_numbers();
  return lanes < kSmallestBlock ? splat<F>(entries[0]) : splat<F>(entries[1]);
}

void cast_groups(const modelopt::BlockCast p, int64_t group, int64_t end_group) {
  using D = double __attribute__((vector_size(8 * kLanes)));
  const int64_t width = kLanes * p.block, per_row = ceil_div(p.cols, width), size = size_of(p.x.dtype);
  const int block_shift = __builtin_ctz(p.block);
  alignas(64) float buffer[kLanes * kLargestBlock];
  for (int64_t row = group / per_row, col = group % per_row * width; group < end_group; ++group) {
    const int64_t first = row * p.cols + col, count = std::min(width, p.cols - col);
    const float* x = buffer;
    if (count == width) {
      x = view_row(p.x, first, count, buffer);
    } else {
      memset(buffer, 0, width * sizeof(float));
      read_row(p.x, first, count, buffer);
    }
    const F global = splat<F>(p.global_amax ? p.global_amax[p.global_per_row ? row : 0] : 0.0f);
    const modelopt::Factors<F> factors = modelopt::block_factors<F, D>(group_maxima(x, p.block), global, p);
    float scales[kLanes], unscales[kLanes];
    store(scales, factors.scale);
    store(unscales, factors.unscale);
    for (int64_t i = 0; i < count; i += kLanes) {
      prefetch(p.x.data, (first + i) * size + kPrefetchBytes);
      const int64_t b = i >> block_shift;
      const modelopt::Factors<F> f{block_entries(scales + b, p.block), block_entries(unscales + b, p.block)};
      write_vector(p.out, p.x.dtype, first + i, first + count, block_value(load<F>(x + i), f, p.type));
    }
    if ((col += width) >= p.cols) col = 0, ++row;
  }
}

struct BlockCastPlan {
  const modelopt::BlockCast& p;
  const Device& device;

  BlockCastPlan(const modelopt::BlockCast& problem, const Device& device, Arena&)
      : p(problem), device(device) {}

  void run() const {
    const int64_t groups = p.rows * ceil_div(p.cols, kLanes * p.block);
    parallel_for(device, workers_for(device, p.rows * p.cols, groups), groups,
                 grain_for(std::min<int64_t>(p.cols, kLanes * p.block)),
                 [&](int64_t, int64_t first, int64_t end) { cast_groups(p, first, end); });
  }
};

}  // namespace
}  // namespace qk::cpu
