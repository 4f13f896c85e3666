// Writes an operand to scratch in the form that a product's kernel reads: see PackAs.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/octet.cuh"

namespace qk::cuda {
namespace {

// A row whose values are all below kTiny is scaled clear of bf16's subnormals, yet stays small enough that no
// sum overflows because of it.
constexpr float kTiny = 0x1p-70f;
constexpr float kPrescale = 0x1p40f;

// A thread writes 8 bytes.
__global__ void pack_codes_kernel(const __grid_constant__ Pack pack) {
  const int64_t start = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 8;
  const int64_t row = start / pack.pitch, offset = start - row * pack.pitch,
                row_bytes = pack.q.layout.row_bytes;
  if (row >= pack.rows) return;
  *reinterpret_cast<uint64_t*>(pack.data + start) =
      load_bytes(pack.q.data + row * row_bytes + offset, row_bytes - offset);
}

__device__ __forceinline__ void store_values(const Pack& pack, int64_t row, int64_t col,
                                             const float* values) {
  if (pack.as == PackAs::half) {
    *reinterpret_cast<uint4*>(pack.data + row * pack.pitch + 2 * col) = pack_vector<__half>(values);
    return;
  }
  constexpr float kLargest = finite_max(DType::bfloat16);
  const bool pair = pack.as == PackAs::bfloat_pair;
  float high[kOctet], low[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    // Neither cutting nor clamping lets a finite value round to Inf.
    const float v = values[i];
    high[i] = !isfinite(v) ? v : pair ? bit_cast<float>(bits_of(v) & ~0xFFFF) : clamp(v, -kLargest, kLargest);
    low[i] = isfinite(v) ? v - high[i] : 0.0f;
  }
  uint8_t* to = pack.data + (pair ? 2 * row : row) * pack.pitch + 2 * col;
  *reinterpret_cast<uint4*>(to) = pack_vector<__nv_bfloat16>(high);
  if (pair) *reinterpret_cast<uint4*>(to + pack.pitch) = pack_vector<__nv_bfloat16>(low);
}

// A block writes one row.
__global__ void __launch_bounds__(1024, 1) pack_values_kernel(const __grid_constant__ Pack pack) {
  const int64_t row = blockIdx.x;
  float* table = shared_memory<float>();
  float scale = 1.0f;
  if (pack.is_quantized) {
    scale = row_scale(pack.q, pack.blocks, row);
    fill_code_table(table, pack.q.layout.element);
    __syncthreads();
  }
  // fp16 has no range to spare for a part of the scale.
  const bool half = pack.as == PackAs::half;
  const float carried = half ? 1.0f : carried_part(scale);
  float prescale = 1.0f;
#pragma unroll 1
  for (;; prescale = kPrescale) {
    int32_t amax = 0;
#pragma unroll 1
    for (int64_t col = threadIdx.x * kOctet; 2 * col < pack.pitch; col += blockDim.x * kOctet) {
      float values[kOctet];
      pack.is_quantized ? load_octet(pack.q, pack.blocks, row, col, table, carried, values)
                        : load_octet(pack.dense, pack.cols, row, col, values);
#pragma unroll
      for (float& value : values) {
        amax = max_of(amax, magnitude_bits(value));
        value *= prescale;
      }
      store_values(pack, row, col, values);
    }
    if (half || prescale == kPrescale || __syncthreads_or(amax >= bits_of(kTiny))) break;
  }
  if (threadIdx.x == 0) pack.factors[row] = half ? scale : remaining_part(scale) / prescale;
}

}  // namespace

void run_pack(const Pack& pack, const Device& device) {
  if (pack.as == PackAs::copy) {
    constexpr int kThreads = 256;
    const int64_t blocks = ceil_div(pack.rows * pack.pitch / 8, kThreads);
    if (blocks > 0) launch("packing codes", pack_codes_kernel, {blocks, kThreads}, device, pack);
  } else if (pack.as == PackAs::dequantized) {
    run(Dequantize{pack.q, pack.data, pack.dtype}, device, nullptr);
  } else if (pack.as != PackAs::none) {
    // Few rows are a matter of latency, so each gets as many threads as it can use.
    const int64_t most = pack.rows < info_of(device).multiprocessors ? 1024 : 256;
    const auto threads = std::clamp<int64_t>(round_up(pack.pitch / 16, kWarpSize), kWarpSize, most);
    launch("packing values", pack_values_kernel,
           {pack.rows, static_cast<int>(threads), kTableCodes * sizeof(float)}, device, pack);
  }
}

}  // namespace qk::cuda
