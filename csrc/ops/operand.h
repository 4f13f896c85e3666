// A quantized operand as the operators take and return it: a list of its parts, in the order of Python's
// Format.parts, beside its format. Only this file and operand.cpp know which parts there are.
#pragma once

#include <tuple>

#include "ops/call.h"

namespace qk::ops {

// A matrix, or a batch of them with each part holding its matrices end to end.
struct Operand {
  Format format;
  Quantized first;
  int64_t count;  // Of matrices.
  bool batched;
};

// A tensor of `cols` columns, with the leading dimensions of its data. It is batched if its scales have three
// dimensions. `name` is for messages.
Operand read_operand(Call& call, const char* name, const TensorList& parts, const Format& format,
                     int64_t cols);

constexpr size_t part_count(const Format& format) {
  return 2 + format.scale.is_two_level() + format.has_zero_point;
}

// The codes, which come first and give an operand its device and leading dimensions.
const Tensor& data_of(const char* op, const char* name, const TensorList& parts);

// Whether no scale of `count` stacked matrices spans two of them. They then have the same parts whether they
// are quantized as a batch or as one matrix.
bool shares_no_scale(const Format& format, int64_t count, int64_t rows);

// All of an operand's rows as one matrix, if it is one or could have been quantized as one.
std::optional<Quantized> as_one_matrix(const Operand& operand);

// Allocates the result of quantizing `x`, whose layout is that of one matrix, and points `cast` at it.
TensorList allocate_parts(const Call& call, const Tensor& x, bool batched, Cast& cast);

// Points `cast` at memory that lives as long as the call.
void allocate_temporary_parts(Call& call, Cast& cast);

// An operator that writes to an argument cannot return a list under torch.compile. It returns the parts,
// followed by an empty tensor if there are only two.
using PartTuple = std::tuple<Tensor, Tensor, Tensor>;
PartTuple as_tuple(const Call& call, TensorList parts);

}  // namespace qk::ops
