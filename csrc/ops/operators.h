// The operators that released.cpp adapts to their first schemas. Each is defined beside its schema.
#pragma once

#include "ops/operand.h"

namespace qk::ops {

using OptionalDType = std::optional<ScalarType>;

TensorList quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                    const OptionalTensor& zero_point, const OptionalTensor& smooth,
                    std::optional<int64_t> rotate, bool batched);
Tensor dequantize(const TensorList& parts, const Text& format, int64_t cols, OptionalDType dtype);
Tensor fake_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                     const OptionalTensor& zero_point);
void fake_quantize_into(const Tensor& x, const Text& format, const OptionalTensor& scale,
                        const OptionalTensor& zero_point, const Tensor& out);

PartTuple rms_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                            const OptionalTensor& zero_point, const OptionalTensor& residual, double eps,
                            const OptionalTensor& weight);
PartTuple layer_norm_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                              const OptionalTensor& zero_point, const OptionalTensor& residual, double eps,
                              const OptionalTensor& weight, const OptionalTensor& bias);
PartTuple glu_quantize(const Tensor& gate, const Text& format, const OptionalTensor& scale,
                       const OptionalTensor& zero_point, const Tensor& up, const Text& activation);

Tensor linear(const Tensor& x, const TensorList& w, const Text& w_format, const OptionalTensor& bias,
              const OptionalText& activation, OptionalDType out_dtype, const OptionalText& x_format,
              const OptionalTensor& x_scale, const OptionalTensor& x_zero_point, const OptionalTensor& smooth,
              std::optional<int64_t> rotate);
Tensor quantized_mm(const TensorList& x, const TensorList& w, const Text& w_format,
                    const OptionalTensor& bias, const OptionalText& activation, OptionalDType out_dtype,
                    const Text& x_format, int64_t k);

}  // namespace qk::ops
