#include "cpu/simd/scalar.h"
// The primitives come first.
#include "cpu/rounding/kernels.h"
