// A small product on which a CUTLASS kernel must give the same values as our own kernels.
#pragma once

#include <optional>
#include <string>

#include "cuda/gemm/kernels.h"

namespace qk::cuda {

const char* name_of(Cutlass kernel);

// What went wrong with `kernel`, if anything. It waits for the stream. A failure that is not the kernel's,
// such as a lack of memory, is thrown.
std::optional<std::string> try_kernel(Cutlass kernel, const Device& device, Host& host);

}  // namespace qk::cuda
