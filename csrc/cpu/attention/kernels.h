// Attention, for the instruction set whose primitives were included first.
#pragma once

#include "cpu/attention/few_queries.h"
#include "cpu/attention/many_queries.h"
#include "cpu/runtime/kernel.h"

namespace qk::cpu {
namespace {

const Kernel<Attention>& attention_kernel(const Attention& p) {
  return p.heads / p.kv_heads * p.queries <= FewQueries::kMostRows ? kPlanned<Attention, FewQueries>
                                                                   : kPlanned<Attention, ManyQueries>;
}

}  // namespace

QK_REGISTER_KERNEL(Attention, kChosen<Attention, attention_kernel>);

}  // namespace qk::cpu
