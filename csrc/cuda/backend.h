// The CUDA backend as csrc/ops sees it. Nothing here needs CUDA's headers.
#pragma once

#include <string>

#include "problems/attention.h"
#include "problems/cast.h"
#include "problems/product.h"

namespace qk::cuda {

struct Device {
  int index;     // Already the current device.
  void* stream;  // A cudaStream_t.
  // Finds a function of torch's CUDA library, or of the cuBLAS that it loaded, and throws std::runtime_error
  // if there is none. If it is null, cuBLAS is not used.
  void* (*find)(const char* name) = nullptr;
  uint32_t admitted = 0;  // Set by admit().
};

constexpr int64_t kWidestHead = 1024;  // Of attention's queries, which are kept in shared memory.

// What the check of a kernel needs from the caller.
struct Host {
  virtual void* allocate(int64_t bytes) = 0;  // On the device, for this stream, until admit() returns.
  virtual void warn(const std::string& message) = 0;
};

// The device to pass to scratch_bytes() and run() for this problem. Only on that may they choose a kernel
// that cannot be emulated. The first time one would be chosen, this checks it, and waits for the stream.
Device admit(const Product& problem, const Device& device, Host& host);
Device admit(const GroupedProduct& problem, const Device& device, Host& host);

template <class Problem>
Device admit(const Problem&, const Device& device, Host&) {
  return device;
}

// A line for each check so far: the device's index, the kernel, and "passed" or why it is off, between tabs.
std::string checked_kernels();

// The size of Product::swizzled, or 0 if the kernel for this product has no use for it.
int64_t swizzled_bytes(const Product& problem, const Device& device);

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
