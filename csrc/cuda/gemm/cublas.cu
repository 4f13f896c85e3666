// The product of many rows in 16 bits, by cuBLAS, once w is decoded to scratch.
//
// It is not called through torch's own product, which by default lets cuBLAS round partial sums to 16 bits.
// That would break our error bound.
#include "cuda/gemm/cublas.h"

#include <stdexcept>
#include <string>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/kernels.h"

namespace qk::cuda {
namespace {

constexpr int kThreads = 256, kFilledRows = 8;  // For each thread.

// Starts each row of the output as the bias, for cuBLAS to add to before it rounds.
__global__ void __launch_bounds__(kThreads)
    fill_bias_kernel(const uint4* bias, uint4* out, int64_t rows, uint32_t row_vectors) {
  const uint32_t across = ceil_div(row_vectors, kThreads), col = blockIdx.x % across * kThreads + threadIdx.x;
  if (col >= row_vectors) return;
  const uint4 vector = __ldg(bias + col);
  const int64_t first = int64_t{blockIdx.x / across} * kFilledRows;
#pragma unroll
  for (int i = 0; i < kFilledRows; ++i) {
    if (first + i < rows) out[(first + i) * row_vectors + col] = vector;
  }
}

void expect_success(int status, const char* what) {
  if (status != cublas::kSuccess)
    throw std::runtime_error(std::string("qkernels: ") + what + " failed with status " +
                             std::to_string(status));
}

// Multiplies row `part` of each of x's pairs, or all of x if it has none.
void multiply(const Operands& op, int part, bool adds, const Device& device) {
  static const auto get_handle =
      reinterpret_cast<cublas::GetHandle*>(device.find("torch_get_current_cuda_blas_handle"));
  static const auto set_mode = reinterpret_cast<cublas::SetMathMode*>(device.find("cublasSetMathMode"));
  static const auto gemm = reinterpret_cast<cublas::GemmEx*>(device.find("cublasGemmEx"));

  const Product& p = op.problem;
  const bool sums = op.plan.leaves_sums;
  const cudaDataType type = op.plan.math == Math::half ? CUDA_R_16F : CUDA_R_16BF;
  const int m = static_cast<int>(p.m), n = static_cast<int>(p.n), k = static_cast<int>(p.k);
  const int x_pitch = op.plan.x == PackAs::bfloat_pair ? 2 * k : k;
  const float alpha = 1.0f, beta = adds ? 1.0f : 0.0f;

  const BesideCaptures relaxed;  // A thread's first call makes its handle, which allocates.
  cublas::Handle handle = nullptr;
  expect_success(get_handle(&handle), "getting torch's cuBLAS handle");
  expect_success(set_mode(handle, cublas::kNoReducedPrecisionReduction), "cublasSetMathMode");
  // Read by columns, our matrices are transposed, so this is out.T = w @ x.T.
  const int status = gemm(handle, cublas::kTransposed, cublas::kAsItIs, n, m, k, &alpha, op.w.data, type, k,
                          op.x.data + part * op.x.pitch, type, x_pitch, &beta, sums ? op.partial_sums : p.out,
                          sums ? CUDA_R_32F : type, sums ? static_cast<int>(round_up(n, 4)) : n,
                          cublas::kComputeInFp32, cublas::kAnyAlgorithm);
  set_mode(handle, cublas::kDefaultMath);  // As torch leaves it after a product of its own.
  expect_success(status, "cublasGemmEx");
}

}  // namespace

void run_cublas(const Operands& op, const Device& device) {
  const Product& p = op.problem;
  const bool starts_as_bias = !op.plan.leaves_sums && p.bias.data != nullptr;
  if (starts_as_bias) {
    const uint32_t row_vectors = p.n / 8;
    launch("filling in the bias", fill_bias_kernel,
           {ceil_div(p.m, kFilledRows) * ceil_div(row_vectors, kThreads), kThreads}, device,
           static_cast<const uint4*>(p.bias.data), static_cast<uint4*>(p.out), p.m, row_vectors);
  }
  multiply(op, 0, starts_as_bias, device);
  if (op.plan.x == PackAs::bfloat_pair) multiply(op, 1, true, device);
}

}  // namespace qk::cuda
