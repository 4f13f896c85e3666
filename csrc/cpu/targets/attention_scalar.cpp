#include "cpu/simd/scalar.h"
// The primitives come first.
#include "cpu/attention/kernels.h"
#include "cpu/decoder/kernels.h"
