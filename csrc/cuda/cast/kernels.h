// The launchers behind run(Cast), one for each kernel's file.
#pragma once

#include "cuda/cast/cast_plan.h"

namespace qk::cuda {

// Each of `count` thread blocks leaves the range of what it read in `maxima`, for gather_range().
void launch_tensor_maxima(const Cast& cast, int32_t* maxima, int count, const Device& device);

// If any of `maxima` is NaN, gives the cast's only block a NaN scale and zero codes.
void launch_nan_check(const Cast& cast, const int32_t* maxima, int count, const Device& device);

// Writes x, smoothed and rotated, to `out`.
void launch_transform(const Cast& cast, float* out, const Device& device);

void launch_flat_cast(const Cast& cast, const CastPlan& plan, int32_t* maxima, const Device& device);
void launch_tiled_cast(const Cast& cast, const CastPlan& plan, const int32_t* maxima, const Device& device);
void launch_general_cast(const Cast& cast, int32_t* scratch, const Device& device);

}  // namespace qk::cuda
