// What choosing a kernel needs to know of a GPU. Plain data, so that a choice can be tested without one.
#pragma once

#include "cuda/backend.h"

namespace qk::cuda {

struct DeviceInfo {
  int capability;  // Of the card: 89 for compute capability 8.9.
  // Of the code that runs on it, which is what `__CUDA_ARCH__ / 10` was when that was compiled. It is below
  // `capability` when the build has nothing newer, so this is the one that says which instructions exist.
  int arch;
  int multiprocessors;
  int max_shared_bytes;  // For one block.
};

// Cached. Throws std::runtime_error, naming the card and the built architectures, if no code fits it.
const DeviceInfo& info_of(const Device& device);

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace qk::cuda
