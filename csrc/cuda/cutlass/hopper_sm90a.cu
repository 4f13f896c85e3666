// Compiles the kernels of hopper.cuh. They share a file because much of the time goes to CUTLASS's headers.
//
// CUTLASS applies block scales by `a += b * c`, which must be one instruction to keep up with wgmma:
// nvcc: -fmad=true
#include "cuda/cutlass/launch.cuh"
// After it.
#include "cuda/cutlass/hopper.cuh"

namespace qk::cuda::cutlass_gemm::hopper {

const CutlassEntry kEntries[] = {
    entry<Dense8<int8_t>>(Cutlass::int8),
    entry<Dense8<E4m3>>(Cutlass::e4m3),
    entry<Dense8<int8_t, float>>(Cutlass::int8_to_fp32),
    entry<Dense8<E4m3, float>>(Cutlass::e4m3_to_fp32),
    entry<FewRows<int8_t>>(Cutlass::int8_few_rows),
    entry<FewRows<E4m3>>(Cutlass::e4m3_few_rows),
    entry<Blocks>(Cutlass::e4m3_blocks),
    entry<Dense16<cutlass::bfloat16_t>>(Cutlass::bfloat),
    entry<Dense16<cutlass::half_t>>(Cutlass::half),
    entry<Grouped<int8_t>>(Cutlass::grouped_int8),
    entry<Grouped<E4m3>>(Cutlass::grouped_e4m3),
    entry<GroupedBlocks>(Cutlass::grouped_e4m3_blocks),
};

}  // namespace qk::cuda::cutlass_gemm::hopper
