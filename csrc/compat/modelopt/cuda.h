// The CUDA backend's overloads for ModelOpt's problems, in the manner of backend.h.
#pragma once

#include "compat/modelopt/problems.h"
#include "cuda/backend.h"

namespace qk::cuda {

inline int64_t scratch_bytes(const modelopt::FakeCast&, const Device&) { return 0; }
inline int64_t scratch_bytes(const modelopt::Nibbles&, const Device&) { return 0; }
inline int64_t scratch_bytes(const modelopt::BlockCast&, const Device&) { return 0; }

void run(const modelopt::FakeCast& problem, const Device& device, void* scratch);
void run(const modelopt::Pack& problem, const Device& device, void* scratch);
void run(const modelopt::Unpack& problem, const Device& device, void* scratch);
void run(const modelopt::BlockCast& problem, const Device& device, void* scratch);

}  // namespace qk::cuda
