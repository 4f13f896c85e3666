#ifdef __aarch64__
#include "cpu/simd/neon.h"
// The primitives come first.
#include "compat/cpu_kernels.h"
#endif
