// Attention for the few queries of generation, where all the time goes on reading the cache once.
//
// Lanes run along a head. A task is one run of one head's keys, against all the queries that share them. It
// leaves each query's top score, its sum of terms and its weighted values, and those are merged in order.
#pragma once

#include "cpu/attention/pages.h"

namespace qk::cpu {
namespace {

template <DType kDtype>
struct DenseDecoder : ExactDecoder<8 * size_of(kDtype)> {
  QK_INLINE F operator()(const uint8_t* row, int64_t i) const {
    return load_values(row + i * size_of(kDtype), kDtype);
  }
};

// For codes with zero points, or with several scales to a token, which cannot be applied to the sums.
template <class Codes, bool kZeroPoints>
struct BlockDecoder : ExactDecoder<Codes::bits> {
  Codes codes;
  SpanScales scales;  // Of a run's tokens, `blocks` for each.
  int64_t blocks;
  int shift;  // From a column to its block.
};

template <class Decoder>
QK_INLINE F decode_token(const Decoder& decoder, const uint8_t* row, int64_t, int64_t col) {
  return decoder(row, col);
}

template <class Codes, bool kZeroPoints>
QK_INLINE F decode_token(const BlockDecoder<Codes, kZeroPoints>& decoder, const uint8_t* row, int64_t token,
                         int64_t col) {
  const int64_t block = token * decoder.blocks + (col >> decoder.shift);
  F code = decoder.codes(row, col);
  if constexpr (kZeroPoints) code -= decoder.scales.zero_points[block];
  return code * decoder.scales.multipliers[block];
}

class FewQueries {
 public:
  static constexpr int64_t kMostRows = 16;

  FewQueries(const Attention& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        rows_(rows_per_head(p)),
        runs_(count_runs(p)),
        kv_heads_(p.batch * p.kv_heads),
        workers_(workers_for(device, kv_heads_ * p.keys * (p.dim + p.value_dim), kv_heads_ * runs_)),
        keys_(p.dim, kRun, workers_, arena),
        values_(p.value_dim, kRun, workers_, arena),
        run_list_(arena.take<KeyRun>(runs_)),
        q_(arena.take<float>(workers_, rows_ * keys_.stride())),
        weighted_(arena.take<float>(kv_heads_ * runs_ * rows_ * values_.stride())),
        terms_(arena.take<Terms>(kv_heads_ * runs_ * rows_)),
        merged_(arena.take<float>(workers_, values_.stride())) {}

  void run() const {
    KeyRun* next = run_list_;
    for_each_run(p_.k, p_.start, p_.keys, kRun, [&](const KeyRun& run) { *next++ = run; });
    parallel_for(device_, workers_, kv_heads_ * runs_, 1, [&](int64_t worker, int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        for (int64_t row = 0; row < rows_ && (task == begin || task % runs_ == 0); ++row) {
          const QueryRow q(p_, task / runs_, row);
          read_row(p_.q, p_.q_strides(q.batch, q.head, q.query), p_.dim, q_[worker] + row * keys_.stride());
        }
        attend(worker, task);
      }
    });
    const int64_t outputs = kv_heads_ * rows_;
    parallel_for(device_,
                 std::min(workers_, workers_for(device_, outputs * runs_ * p_.value_dim / 4, outputs)),
                 outputs, 1, [&](int64_t worker, int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) merge(worker, i / rows_, i % rows_);
                 });
  }

 private:
  static constexpr int64_t kRun = 128;
  static constexpr int kMostAtOnce = kIsa == Isa::scalar ? 1 : 4;  // Queries that share a decoded vector.

  // The keys, or vectors of a value, whose sums with that many queries fit in half the registers.
  template <int kQ>
  static constexpr int kWithQueries = kQ * 4 <= kRegisters / 2 ? 4 : 2;

  struct Terms {
    float top, sum;
  };

  // A run's tokens. Their values are what a decoder gives, times their multipliers if they have any.
  struct Tokens {
    const uint8_t* data;
    int64_t step, count;
    const float* multipliers;
  };

  static int64_t count_runs(const Attention& p) {
    int64_t count = 0;
    for_each_run(p.k, p.start, p.keys, kRun, [&](const KeyRun&) { ++count; });
    return count;
  }

  // Calls `use(decoder, tokens)`. Floats and the usual formats are read where they lie, and others by a
  // buffer.
  template <class Use>
  QK_INLINE void with_tokens(const RunDecoder& from, int64_t worker, const Page& page, int64_t first,
                             int64_t count, Use use) const {
    const Layout& layout = page.quantized.layout;
    const bool is_whole = from.dim() > 0 && from.dim() % kLanes == 0;
    if (is_whole && page.is_quantized && layout.block_rows == 1) {
      Tokens tokens{page.quantized.data + first * layout.row_bytes, layout.row_bytes, count, nullptr};
      const bool is_int8 = layout.element == kInt8, has_zero_point = layout.has_zero_point;
      if (layout.col_blocks == 1 && !has_zero_point && (is_int8 || layout.element == kE4m3)) {
        tokens.multipliers = from.read_token_scales(worker, page, first, count).multipliers;
        return is_int8 ? use(Int8Decoder{}, tokens) : use(E4m3Decoder{}, tokens);
      }
      if constexpr (kIsa != Isa::scalar) {
        const Span span(layout, 0, from.dim());
        if (span.is_regular() && (layout.element.bits == 4 || (is_int8 && !has_zero_point))) {
          const SpanScales scales = from.read_token_scales(worker, page, first, count);
          const auto in_blocks = [&](auto codes, auto zero_points) {
            use(BlockDecoder<decltype(codes), zero_points()>{{}, codes, scales, span.blocks, span.shift()},
                tokens);
          };
          if (is_int8) return in_blocks(Int8Decoder{}, std::false_type{});
          float values[16];
          for (int32_t code = 0; code < 16; ++code) values[code] = decode_element(code, layout.element);
          const TableDecoder table{{}, load<Table>(values)};
          return has_zero_point ? in_blocks(table, std::true_type{}) : in_blocks(table, std::false_type{});
        }
      }
    }
    const bool in_place = is_whole && !page.is_quantized;
    const Dense dense = in_place ? page.dense : Dense{from.decode(worker, page, first, count)};
    const int64_t size = size_of(dense.dtype);
    const Tokens tokens{offset(dense.data, in_place ? first * size : 0),
                        (in_place ? page.strides.token : from.stride()) * size, count, nullptr};
    with_dtype(dense.dtype, [&](auto dtype) { use(DenseDecoder<dtype()>{}, tokens); });
  }

  // Calls `use(row, count)` over the rows, with `count` a constant.
  template <class Use>
  QK_INLINE void for_each_group(Use use) const {
    for (int64_t row = 0; row < rows_; row += kMostAtOnce) {
      unrolled<kMostAtOnce>([&](auto less) {
        if (std::min<int64_t>(kMostAtOnce, rows_ - row) == less + 1)
          use(row, std::integral_constant<int, less + 1>{});
      });
    }
  }

  void attend(int64_t worker, int64_t task) const {
    const int64_t kv_head = task / runs_, batch = kv_head / p_.kv_heads, head = kv_head % p_.kv_heads;
    const KeyRun run = run_list_[task % runs_];
    const Page k = p_.k[run.page].of_head(kv_head), v = p_.v[run.page].of_head(kv_head);
    const int64_t first_value = v.strides(batch, head, run.token);
    // Fetching the values beside the keys gives a core two streams, which it reads faster than one.
    const int64_t unit = v.is_quantized ? v.quantized.layout.row_bytes : size_of(v.dense.dtype);
    const Tokens next{offset(v.is_quantized ? v.quantized.data : v.dense.data, first_value * unit),
                      v.strides.token * unit, run.count, nullptr};
    float scores[kMostRows][kRun];
    with_tokens(keys_, worker, k, k.strides(batch, head, run.token), run.count,
                [&](auto decoder, Tokens keys) {
                  for_each_group([&](int64_t row, auto count) {
                    score<count()>(decoder, keys, next, q_[worker] + row * keys_.stride(), scores + row);
                  });
                });
    for (int64_t row = 0; row < rows_; ++row)
      terms_[task * rows_ + row] = exponentiate(QueryRow(p_, kv_head, row), run, scores[row]);
    with_tokens(values_, worker, v, first_value, run.count, [&](auto decoder, Tokens values) {
      for (int64_t row = 0; row < rows_ && values.multipliers; ++row) {
        for (int64_t i = 0; i < run.count; i += kLanes)
          store(scores[row] + i,
                load<F>(scores[row] + i) * load<F>(values.multipliers + i) * decoder.kFactor);
      }
      for_each_group([&](int64_t row, auto count) {
        weigh<count()>(decoder, values, scores + row, weighted_ + (task * rows_ + row) * values_.stride());
      });
    });
  }

  // Scores to the end of a vector, where the last key is repeated.
  template <int kQ, class Decoder>
  __attribute__((noinline)) void score(Decoder decoder, const Tokens keys, const Tokens values,
                                       const float* q, float (*scores)[kRun]) const {
    constexpr int kKeys = kWithQueries<kQ>;
    const int64_t dim = keys_.stride(), value_bytes = std::min(values.step, 4 * p_.value_dim);
    for (int64_t first = 0; first < keys.count; first += kLanes) {
      F lanes[kQ][kLanes];
      for (int r = 0; r < kLanes; r += kKeys) {
        const uint8_t* rows[kKeys];
        int64_t tokens[kKeys];
        QK_UNROLL
        for (int j = 0; j < kKeys; ++j) {
          tokens[j] = std::min(first + r + j, keys.count - 1);
          rows[j] = keys.data + tokens[j] * keys.step;
        }
        for (int64_t i = 0; i < kKeys * value_bytes; i += 64)
          prefetch(values.data, (first + r) * values.step + i);
        for (int64_t i = 0; i < kKeys * dim * Decoder::bits / 8; i += 64) prefetch_near(rows[0], 1024 + i);
        F sums[kQ][kKeys] = {};
        for (int64_t d = 0; d < dim; d += kLanes) {
          QK_UNROLL
          for (int j = 0; j < kKeys; ++j) {
            const F key = decode_token(decoder, rows[j], tokens[j], d);
            QK_UNROLL
            for (int i = 0; i < kQ; ++i) sums[i][j] = multiply_add(key, load<F>(q + i * dim + d), sums[i][j]);
          }
        }
        QK_UNROLL
        for (int i = 0; i < kQ * kKeys; ++i) lanes[i / kKeys][r + i % kKeys] = sums[i / kKeys][i % kKeys];
      }
      F factor = splat<F>(p_.scale * Decoder::kFactor);
      if (keys.multipliers) factor *= load<F>(keys.multipliers + first);
      for (int i = 0; i < kQ; ++i) store(scores[i] + first, reduce_each<Sum>(lanes[i]) * factor);
    }
  }

  // Masks a row's scores, and replaces them by the softmax's terms.
  Terms exponentiate(const QueryRow& q, const KeyRun& run, float* scores) const {
    const int64_t seen = std::clamp<int64_t>(visible_keys(p_, q.query) - run.key, 0, run.count);
    const int64_t in_mask = p_.mask.data ? p_.mask.strides(q.batch, q.head, q.query) + run.key : 0;
    F top = splat<F>(-kInf), sum{};
    for (int64_t i = 0; i < run.count; i += kLanes) {
      F score = load<F>(scores + i);
      if (p_.mask.data) score += load_mask(p_.mask, in_mask + i, run.count - i);
      score = lane_numbers() < static_cast<int32_t>(seen - i) ? score : splat<F>(-kInf);
      store(scores + i, score);
      top = max_of(score, top);
    }
    top = splat<F>(reduce<Max>(top));
    for (int64_t i = 0; i < run.count; i += kLanes) {
      const F term = softmax_term(load<F>(scores + i), top);
      store(scores + i, term);
      sum += term;
    }
    return {top[0], reduce<Sum>(sum)};
  }

  template <int kQ, class Decoder>
  __attribute__((noinline)) void weigh(Decoder decoder, const Tokens values, const float (*terms)[kRun],
                                       float* out) const {
    const int64_t dim = values_.stride();
    int64_t d = 0;
    const auto columns = [&](auto count) __attribute__((always_inline)) {
      constexpr int kVectors = count();
      for (; d + kVectors * kLanes <= dim; d += kVectors * kLanes) {
        F sums[kQ][kVectors] = {};
        const uint8_t* row = values.data;
        for (int64_t key = 0; key < values.count; ++key, row += values.step) {
          QK_UNROLL
          for (int j = 0; j < kVectors; ++j) {
            const F value = decode_token(decoder, row, key, d + j * kLanes);
            QK_UNROLL
            for (int i = 0; i < kQ; ++i)
              sums[i][j] = multiply_add(value, splat<F>(terms[i][key]), sums[i][j]);
          }
        }
        QK_UNROLL
        for (int i = 0; i < kQ * kVectors; ++i)
          store(out + i / kVectors * dim + d + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
      }
    };
    columns(std::integral_constant<int, kWithQueries<kQ>>{});
    columns(std::integral_constant<int, 1>{});
  }

  void merge(int64_t worker, int64_t kv_head, int64_t row) const {
    const int64_t first = kv_head * runs_ * rows_ + row, dim = values_.stride();
    float top = -kInf, sum = 0;
    for (int64_t run = 0; run < runs_; ++run) top = std::max(top, terms_[first + run * rows_].top);
    float* const out = merged_[worker];
    std::fill_n(out, dim, 0.0f);
    for (int64_t run = 0, at = first; run < runs_; ++run, at += rows_) {
      const F share = softmax_term(splat<F>(terms_[at].top), splat<F>(top));
      sum += share[0] * terms_[at].sum;
      for (int64_t d = 0; d < dim; d += kLanes)
        store(out + d, multiply_add(load<F>(weighted_ + at * dim + d), share, load<F>(out + d)));
    }
    for (int64_t d = 0; d < dim && sum != 0; d += kLanes) store(out + d, load<F>(out + d) / sum);
    write_row(out, p_.value_dim, p_.out, p_.q.dtype, QueryRow(p_, kv_head, row).output(p_) * p_.value_dim);
  }

  const Attention& p_;
  const Device& device_;
  const int64_t rows_, runs_, kv_heads_, workers_;  // `kv_heads_` is over the whole batch.
  const RunDecoder keys_, values_;
  KeyRun* run_list_;
  const PerWorker<float> q_;
  float* weighted_;
  Terms* terms_;
  const PerWorker<float> merged_;
};

}  // namespace
}  // namespace qk::cpu
