// Attention for many queries, with the softmax kept running over the keys (Milakov and Gimelshein, 2018).
//
// Lanes run along the queries, so the softmax needs no reduction across them, and keys and values are both
// broadcast from their own rows. A task is a few panels of one head's queries, which share each decoded run.
#pragma once

#include "cpu/attention/pages.h"

namespace qk::cpu {
namespace {

class ManyQueries {
 public:
  ManyQueries(const Attention& p, const Device& device, Arena& arena)
      : p_(p),
        device_(device),
        rows_(rows_per_head(p)),
        blocks_(ceil_div(rows_, kPanels * kPanel)),
        tasks_(p.batch * p.kv_heads * blocks_),
        workers_(workers_for(device, tasks_ * p.keys * (p.dim + p.value_dim), tasks_)),
        keys_(p.dim, kRun, workers_, arena),
        values_(p.value_dim, kRun, workers_, arena),
        q_(arena.take<F>(workers_, kPanels * keys_.stride() * kVectors)),
        out_(arena.take<F>(workers_, kPanels * values_.stride() * kVectors)),
        staged_(arena.take<float>(workers_, kLanes * std::max(keys_.stride(), values_.stride()))) {}

  void run() const {
    parallel_for(device_, workers_, tasks_, 1, [&](int64_t worker, int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) attend(worker, task / blocks_, task % blocks_);
    });
  }

 private:
  // A tile's sums are kTile keys, or columns of the values, by kVectors of queries.
  static constexpr int kTile = std::min(kLanes, kRegisters / 4), kVectors = 3;
  static constexpr int64_t kPanel = kVectors * kLanes, kPanels = 6, kRun = 64;

  struct Panel {
    int64_t first, count;  // Rows. Lanes past them repeat the last.
    F *q, *out;            // [column][kVectors].
    F top[kVectors], sum[kVectors];
    int64_t visible[kPanel], in_mask[kPanel];
  };

  void attend(int64_t worker, int64_t kv_head, int64_t block) const {
    Panel panels[kPanels];
    const int64_t first = block * kPanels * kPanel,
                  count = std::min(kPanels, ceil_div(rows_ - first, kPanel));
    for (int64_t i = 0; i < count; ++i) {
      Panel& panel = panels[i];
      panel.first = first + i * kPanel, panel.count = std::min(kPanel, rows_ - panel.first);
      panel.q = q_[worker] + i * keys_.stride() * kVectors;
      panel.out = out_[worker] + i * values_.stride() * kVectors;
      begin(worker, kv_head, panel);
    }
    const int64_t batch = kv_head / p_.kv_heads, head = kv_head % p_.kv_heads;
    for_each_run(p_.k, p_.start, panels[count - 1].visible[kPanel - 1], kRun, [&](const KeyRun& run) {
      const Page k = p_.k[run.page].of_head(kv_head), v = p_.v[run.page].of_head(kv_head);
      float* const keys = keys_.decode(worker, k, k.strides(batch, head, run.token), run.count);
      std::fill(keys + run.count * keys_.stride(), keys + round_up(run.count, kTile) * keys_.stride(), 0.0f);
      const float* values = values_.decode(worker, v, v.strides(batch, head, run.token), run.count);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t seen = std::min(run.count, panels[i].visible[kPanel - 1] - run.key);
        if (seen > 0) add_keys(panels[i], run.key, seen, keys, values);
      }
    });
    for (int64_t i = 0; i < count; ++i) finish(worker, kv_head, panels[i]);
  }

  void begin(int64_t worker, int64_t kv_head, Panel& panel) const {
    const int64_t dim = keys_.stride();
    for (int v = 0; v < kVectors; ++v) {
      for (int lane = 0, i = v * kLanes; lane < kLanes; ++lane, ++i) {
        const QueryRow q(p_, kv_head, panel.first + std::min<int64_t>(i, panel.count - 1));
        read_row(p_.q, p_.q_strides(q.batch, q.head, q.query), p_.dim, staged_[worker] + lane * dim);
        panel.visible[i] = visible_keys(p_, q.query);
        if (p_.mask.data) panel.in_mask[i] = p_.mask.strides(q.batch, q.head, q.query);
      }
      for (int64_t d = 0; d < dim; d += kLanes) {
        U square[kLanes];
        QK_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<U>(staged_[worker] + i * dim + d);
        transpose(square);
        QK_UNROLL
        for (int i = 0; i < kLanes; ++i) panel.q[(d + i) * kVectors + v] = F(square[i]) * p_.scale;
      }
      panel.top[v] = splat<F>(-kInf), panel.sum[v] = F{};
    }
    std::fill_n(panel.out, values_.stride() * kVectors, F{});
  }

  // Adds to sums[r] the sum over j of w[r * row_step + j * step] times x[j].
  static QK_INLINE void add_products(const F* x, const float* w, int64_t row_step, int64_t step,
                                     int64_t count, F (&sums)[kTile][kVectors]) {
    QK_PRAGMA(GCC unroll 2)
    for (int64_t j = 0; j < count; ++j, x += kVectors, w += step) {
      QK_UNROLL
      for (int r = 0; r < kTile; ++r) {
        const F weight = splat<F>(w[r * row_step]);
        QK_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(x[v], weight, sums[r][v]);
      }
    }
  }

  template <class Body>
  static QK_INLINE void for_each_sum(Body body) {
    unrolled<kTile * kVectors>([&](auto i) { body(i / kVectors, i % kVectors); });
  }

  __attribute__((noinline)) void add_keys(Panel& panel, int64_t key, int64_t count, const float* keys,
                                          const float* values) const {
    F scores[kRun][kVectors];
    for (int64_t j = 0; j < count; j += kTile) {
      F sums[kTile][kVectors] = {};
      add_products(panel.q, keys + j * keys_.stride(), keys_.stride(), 1, p_.dim, sums);
      for_each_sum([&](int r, int v) { scores[j + r][v] = sums[r][v]; });
    }
    if (p_.mask.data || panel.visible[0] < key + count) mask(panel, key, count, scores);
    F kept[kVectors];  // The share of the earlier terms under the new top score.
    for (int v = 0; v < kVectors; ++v) {
      F top = panel.top[v], sum{};
      for (int64_t j = 0; j < count; ++j) top = max_of(scores[j][v], top);
      for (int64_t j = 0; j < count; ++j) sum += scores[j][v] = softmax_term(scores[j][v], top);
      kept[v] = softmax_term(panel.top[v], top);
      panel.top[v] = top, panel.sum[v] = multiply_add(panel.sum[v], kept[v], sum);
    }
    for (int64_t d = 0; d < values_.stride(); d += kTile) {
      F sums[kTile][kVectors];
      F* const out = panel.out + d * kVectors;
      for_each_sum([&](int r, int v) { sums[r][v] = out[r * kVectors + v] * kept[v]; });
      add_products(scores[0], values + d, 1, values_.stride(), count, sums);
      for_each_sum([&](int r, int v) { out[r * kVectors + v] = sums[r][v]; });
    }
  }

  void mask(const Panel& panel, int64_t key, int64_t count, F (*scores)[kVectors]) const {
    for (int v = 0; v < kVectors; ++v) {
      for (int64_t j = 0; j < count && p_.mask.data; j += kLanes) {
        U square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = U(load_mask(p_.mask, panel.in_mask[v * kLanes + i] + key + j, count - j));
        transpose(square);
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - j); ++i) scores[j + i][v] += F(square[i]);
      }
      I seen;
      for (int i = 0; i < kLanes; ++i)
        seen[i] = std::clamp<int64_t>(panel.visible[v * kLanes + i] - key, 0, count);
      for (int32_t j = seen[0]; j < count; ++j) scores[j][v] = j < seen ? scores[j][v] : splat<F>(-kInf);
    }
  }

  void finish(int64_t worker, int64_t kv_head, const Panel& panel) const {
    const int64_t dim = values_.stride();
    for (int v = 0; v * kLanes < panel.count; ++v) {
      const F inverse = panel.sum[v] == 0.0f ? F{} : 1.0f / panel.sum[v];
      for (int64_t d = 0; d < dim; d += kLanes) {
        U square[kLanes];
        QK_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = U(panel.out[(d + i) * kVectors + v] * inverse);
        transpose(square);
        QK_UNROLL
        for (int i = 0; i < kLanes; ++i) store(staged_[worker] + i * dim + d, square[i]);
      }
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, panel.count - v * kLanes); ++i) {
        write_row(staged_[worker] + i * dim, p_.value_dim, p_.out, p_.q.dtype,
                  QueryRow(p_, kv_head, panel.first + v * kLanes + i).output(p_) * p_.value_dim);
      }
    }
  }

  const Attention& p_;
  const Device& device_;
  const int64_t rows_, blocks_, tasks_, workers_;
  const RunDecoder keys_, values_;
  const PerWorker<F> q_, out_;
  const PerWorker<float> staged_;
};

}  // namespace
}  // namespace qk::cpu
