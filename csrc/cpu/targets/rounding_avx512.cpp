#ifdef __x86_64__
#include "cpu/simd/avx512.h"
// The primitives come first.
#include "cpu/rounding/kernels.h"

QK_END_TARGET
#endif
