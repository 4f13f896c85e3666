#ifdef __aarch64__
#include "cpu/simd/neon.h"
// The primitives come first.
#include "cpu/rounding/kernels.h"
#endif
