// Python warnings from an operator. Torch's own only print to stderr there, where no filter or log sees them.
#pragma once

#include <string>

namespace qk::ops {

// Issues a RuntimeWarning, from any thread, with or without the GIL. An operator cannot pass a Python
// exception on, so if a filter makes the warning one, this throws std::runtime_error with the same text.
void warn_in_python(const std::string& message);

}  // namespace qk::ops
