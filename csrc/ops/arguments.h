// Operator arguments that take some parsing: formats, activations, rotations and casts.
#pragma once

#include "ops/call.h"

namespace qk::ops {

// A key such as "e2m1:1:32:e8m0:floor". Exported programs store these, so their meaning never changes.
Format parse_format(const Call& call, std::string_view key);

Activation parse_activation(const Call& call, const OptionalText& name);

// The size of a Hadamard matrix for rows of `cols` values. `name` is for messages.
int32_t parse_rotation(const Call& call, const char* name, int64_t size, int64_t cols);

// For one matrix or a batch of `count`. At least one of the two is given.
GivenScale read_given(Call& call, const OptionalTensor& scale, const OptionalTensor& zero_point,
                      const Layout& layout, int64_t count = 1, bool batched = false);

// A cast of `x`, or of its first matrix if it is `batched`, still without its outputs.
Cast read_cast(Call& call, const Tensor& x, const Format& format, const OptionalTensor& scale,
               const OptionalTensor& zero_point, bool batched = false);

// Adds what is done to x before it is quantized.
void read_transforms(Call& call, const OptionalTensor& smooth, std::optional<int64_t> rotate, Cast& cast);

// On a CPU, `rows` of x after a cast's transforms, if it has any, in temporary fp32.
Dense transformed(Call& call, Dense x, int64_t rows, const Cast& cast);

// The bytes of a cast's input, given scale and given zero point, which nothing it writes may overlap.
Call::Region input_region(const Cast& cast);
Call::Region scale_region(const Cast& cast);
Call::Region zero_point_region(const Cast& cast);

}  // namespace qk::ops
