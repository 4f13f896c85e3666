// Attention, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/attention/few_queries.h"
#include "cpu/attention/many_queries.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {
namespace {

const Kernel<Attention>& attention_kernel(const Attention& p) {
  return rows_per_head(p) <= FewQueries::kMostRows ? kPlanned<Attention, FewQueries>
                                                   : kPlanned<Attention, ManyQueries>;
}

struct RowCopier {
  const CopyRows& p;
  const Device& device;

  RowCopier(const CopyRows& p, const Device& device, Arena&) : p(p), device(device) {}

  void run() const {
    const int64_t workers = workers_for(device, p.rows * p.bytes / 8, p.rows);
    parallel_for(device, workers, p.rows, 1, [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        memcpy(p.to + row * p.to_step, p.from + row * p.from_step, p.bytes);
    });
  }
};

}  // namespace

QK_REGISTER_PLAN(CopyRows, RowCopier);
QK_REGISTER_KERNEL(Attention, kChosen<Attention, attention_kernel>);

}  // namespace qk::cpu
