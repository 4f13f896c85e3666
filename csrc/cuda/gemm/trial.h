// A small product on which a library's kernel must give the same values as our own kernels.
#pragma once

#include <optional>
#include <string>

#include "cuda/gemm/kernels.h"

namespace qk::cuda {

const char* name_of(Library kernel);

// What went wrong with `kernel`, if anything. It waits for the stream. A failure that is not the kernel's,
// such as a lack of memory, is thrown.
std::optional<std::string> try_kernel(Library kernel, const Device& device, Host& host);

}  // namespace qk::cuda
