#ifdef __x86_64__
#include "cpu/simd/avx512.h"
// The primitives come first.
#include "cpu/attention/kernels.h"
#include "cpu/decoder/kernels.h"

QK_END_TARGET
#endif
