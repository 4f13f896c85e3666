// The CUDA backend as csrc/ops sees it. Nothing here needs CUDA's headers.
#pragma once

#include "problems/attention.h"
#include "problems/cast.h"
#include "problems/product.h"

namespace qk::cuda {

struct Device {
  int index;     // Already the current device.
  void* stream;  // A cudaStream_t.
};

constexpr int64_t kWidestHead = 1024;  // Of attention's queries, which are kept in shared memory.

int64_t scratch_bytes(const Cast& problem, const Device& device);
int64_t scratch_bytes(const Attention& problem, const Device& device);
int64_t scratch_bytes(const CopyRows& problem, const Device& device);
int64_t scratch_bytes(const FusedCast& problem, const Device& device);
int64_t scratch_bytes(const Hadamard& problem, const Device& device);
int64_t scratch_bytes(const Dequantize& problem, const Device& device);
int64_t scratch_bytes(const Embedding& problem, const Device& device);
int64_t scratch_bytes(const Product& problem, const Device& device);
int64_t scratch_bytes(const GroupedProduct& problem, const Device& device);

// These enqueue and return. A failed launch throws std::runtime_error.
void run(const Cast& problem, const Device& device, void* scratch);
void run(const Attention& problem, const Device& device, void* scratch);
void run(const CopyRows& problem, const Device& device, void* scratch);
void run(const FusedCast& problem, const Device& device, void* scratch);
void run(const Hadamard& problem, const Device& device, void* scratch);
void run(const Dequantize& problem, const Device& device, void* scratch);
void run(const Embedding& problem, const Device& device, void* scratch);
void run(const Product& problem, const Device& device, void* scratch);
void run(const GroupedProduct& problem, const Device& device, void* scratch);

}  // namespace qk::cuda
