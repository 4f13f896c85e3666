#ifdef __aarch64__
#include "cpu/simd/neon.h"
// The primitives come first.
#include "cpu/attention/kernels.h"
#include "cpu/decoder/kernels.h"
#endif
