// The little of cuBLAS that we call. The module uses the copy that torch has loaded, of whichever version, so
// it is built without cuBLAS's headers and is not linked with it.
#pragma once

#include <library_types.h>

#include <cstdint>

namespace qk::cuda::cublas {

using Handle = void*;

// Values of cublasStatus_t, cublasOperation_t, cublasComputeType_t, cublasGemmAlgo_t and cublasMath_t.
constexpr int kSuccess = 0;
constexpr int kAsItIs = 0, kTransposed = 1;
constexpr int kComputeInFp32 = 68;
constexpr int kAnyAlgorithm = -1;
constexpr int kDefaultMath = 0, kNoReducedPrecisionReduction = 16;

// torch_get_current_cuda_blas_handle: this thread's handle, set to the current stream and a workspace.
using GetHandle = int32_t(Handle* handle);
// cublasSetMathMode
using SetMathMode = int(Handle handle, int mode);
// cublasGemmEx: c[m, n] = alpha * a[m, k] @ b[k, n] + beta * c, with every matrix stored by columns.
using GemmEx = int(Handle handle, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
                   const void* a, cudaDataType a_type, int a_pitch, const void* b, cudaDataType b_type,
                   int b_pitch, const void* beta, void* c, cudaDataType c_type, int c_pitch, int compute,
                   int algorithm);

}  // namespace qk::cuda::cublas
