#ifdef __aarch64__
#include "cpu/simd/neon.h"
// The primitives come first.
#include "cpu/cast/kernels.h"
#endif
