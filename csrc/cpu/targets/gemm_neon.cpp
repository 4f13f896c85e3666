#ifdef __aarch64__
#include "cpu/simd/neon.h"
// The primitives come first.
#include "cpu/gemm/kernels.h"
#endif
