#ifdef __x86_64__
#include "cpu/simd/avx2.h"
// The primitives come first.
#include "cpu/cast/avx2_nf4.h"
#include "cpu/cast/kernels.h"

QK_END_TARGET
#endif
