// Quantization and fake quantization: choose, then launch.
#include "cuda/cast/kernels.h"

namespace qk::cuda {

int64_t scratch_bytes(const Cast& problem, const Device& device) {
  const CastPlan plan = plan_cast(problem, info_of(device));
  if (plan.kernel != CastPlan::Kernel::staged) return plan.scratch_bytes;
  return plan.scratch_bytes + scratch_bytes(cast_of_rows(problem, nullptr), device);
}

void run(const Cast& problem, const Device& device, void* scratch) {
  const CastPlan plan = plan_cast(problem, info_of(device));
  auto* maxima = static_cast<int32_t*>(scratch);
  if (plan.maxima_before != 0) launch_tensor_maxima(problem, maxima, plan.maxima_before, device);
  switch (plan.kernel) {
    case CastPlan::Kernel::flat:
      launch_flat_cast(problem, plan, maxima, device);
      break;
    case CastPlan::Kernel::tiled:
      launch_tiled_cast(problem, plan, maxima, device);
      break;
    case CastPlan::Kernel::staged:
      launch_transform(problem, static_cast<float*>(scratch), device);
      run(cast_of_rows(problem, scratch), device, static_cast<char*>(scratch) + plan.scratch_bytes);
      break;
    case CastPlan::Kernel::general:
      launch_general_cast(problem, maxima, device);
      break;
  }
  if (plan.check_after) launch_nan_check(problem, maxima, static_cast<int>(plan.blocks), device);
}

}  // namespace qk::cuda
