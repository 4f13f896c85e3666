// A model of cublasGemmEx, written from its manual, that tests our arguments to it and the kernels around it.
// It shows nothing of cuBLAS itself.
#include <algorithm>
#include <string_view>
#include <vector>

#include "cuda/common/dense.cuh"
#include "cuda/gemm/cublas.h"
#include "problems/stand_in.h"

namespace qk::emulator {
namespace {

using namespace cuda;

// The manual's numbers, apart from those in cublas.h so that a slip there shows.
constexpr int kOpT = 1, kCompute32F = 68, kGemmDefault = -1, kDisallowReducedPrecisionReduction = 16;
constexpr int kInvalidValue = 7, kExecutionFailed = 13, kNotSupported = 15;

int math_mode;

int32_t get_handle(cublas::Handle* handle) {
  *handle = &math_mode;
  math_mode = 0;
  return 0;
}

int set_math_mode(cublas::Handle handle, int mode) {
  *static_cast<int*>(handle) = mode;
  return 0;
}

DType dtype_of(cudaDataType type) {
  return type == CUDA_R_32F ? DType::float32 : type == CUDA_R_16F ? DType::float16 : DType::bfloat16;
}

// `count` runs of k values: each is a stored column, or else a stored row.
std::vector<double> runs_of(const void* data, cudaDataType type, int64_t pitch, int count, int k,
                            bool columns) {
  std::vector<double> values;
  for (int64_t run = 0; run < count; ++run) {
    for (int64_t i = 0; i < k; ++i)
      values.push_back(load_float(data, dtype_of(type), columns ? run * pitch + i : i * pitch + run));
  }
  return values;
}

int gemm(cublas::Handle handle, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
         const void* a, cudaDataType a_type, int a_pitch, const void* b, cudaDataType b_type, int b_pitch,
         const void* beta, void* c, cudaDataType c_type, int c_pitch, int compute, int algorithm) {
  const bool a_columns = a_operation == kOpT, b_columns = b_operation != kOpT;
  if (a_pitch < (a_columns ? k : m) || b_pitch < (b_columns ? k : n) || c_pitch < m) return kInvalidValue;
  if ((a_type != CUDA_R_16F && a_type != CUDA_R_16BF) || b_type != a_type || compute != kCompute32F ||
      (c_type != a_type && c_type != CUDA_R_32F) || algorithm != kGemmDefault)
    return kNotSupported;
  if (planted == "refused") return kExecutionFailed;

  // Unless it is forbidden to, cuBLAS may split k and keep the running sum in the output's type.
  const bool whole = *static_cast<int*>(handle) & kDisallowReducedPrecisionReduction;
  const int stretch = whole ? k : 128;
  const DType out = dtype_of(c_type);
  const std::vector<double> rows = runs_of(a, a_type, a_pitch, m, k, a_columns),
                            cols = runs_of(b, b_type, b_pitch, n, k, b_columns);
  for (int64_t col = 0; col < n - (planted == "unwritten"); ++col) {
    for (int64_t row = 0; row < m; ++row) {
      const int64_t index = col * c_pitch + row;
      for (int first = 0; first < k; first += stretch) {
        const float kept = first == 0 ? *static_cast<const float*>(beta) : 1.0f;
        const float sum = dot(&rows[row * k + first], &cols[col * k + first], std::min(stretch, k - first));
        float value = *static_cast<const float*>(alpha) * sum;
        if (kept != 0.0f) value += kept * load_float(c, out, index);
        store_float(c, out, index, planted == "wrong" && col == n / 2 && row == m - 1 ? value + 8.0f : value);
      }
    }
  }
  return 0;
}

}  // namespace

void* find_cublas_stand_in(const char* name) {
  if (name == std::string_view("torch_get_current_cuda_blas_handle"))
    return reinterpret_cast<void*>(get_handle);
  if (name == std::string_view("cublasSetMathMode")) return reinterpret_cast<void*>(set_math_mode);
  if (name == std::string_view("cublasGemmEx")) return reinterpret_cast<void*>(gemm);
  fault("no stand-in has that name");
}

}  // namespace qk::emulator
