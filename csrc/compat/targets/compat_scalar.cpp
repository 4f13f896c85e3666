#include "cpu/simd/scalar.h"
// The primitives come first.
#include "compat/cpu_kernels.h"
