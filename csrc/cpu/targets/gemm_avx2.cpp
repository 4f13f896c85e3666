#ifdef __x86_64__
#include "cpu/simd/avx2.h"
// The primitives come first.
#include "cpu/gemm/kernels.h"
#include "cpu/gemm/microkernels/avx2_chunks.h"

QK_END_TARGET
#endif
