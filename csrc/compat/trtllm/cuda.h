// The CUDA backend's overloads for TensorRT-LLM's problems, in the manner of backend.h.
#pragma once

#include "compat/trtllm/problems.h"
#include "cuda/backend.h"

namespace qk::cuda {

inline int64_t scratch_bytes(const trtllm::TensorCast&, const Device&) { return 0; }
int64_t scratch_bytes(const trtllm::RowCast& problem, const Device& device);

void run(const trtllm::TensorCast& problem, const Device& device, void* scratch);
void run(const trtllm::RowCast& problem, const Device& device, void* scratch);

}  // namespace qk::cuda
