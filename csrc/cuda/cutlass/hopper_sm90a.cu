// Compiles the kernels of hopper.cuh. They share a file because much of the time goes to CUTLASS's headers.
//
// CUTLASS applies block scales by `a += b * c`, which must be one instruction to keep up with wgmma:
// nvcc: -fmad=true
#include "cuda/cutlass/launch.cuh"
// After it.
#include "cuda/cutlass/hopper.cuh"

namespace qk::cuda::cutlass_gemm::hopper {

const CutlassEntry kEntries[] = {
    entry<Dense8<int8_t>>(Library::int8),
    entry<Dense8<E4m3>>(Library::e4m3),
    entry<Dense8<int8_t, float>>(Library::int8_to_fp32),
    entry<Dense8<E4m3, float>>(Library::e4m3_to_fp32),
    entry<FewRows<int8_t>>(Library::int8_few_rows),
    entry<FewRows<E4m3>>(Library::e4m3_few_rows),
    entry<Blocks>(Library::e4m3_blocks),
    entry<Grouped<int8_t>>(Library::grouped_int8),
    entry<Grouped<E4m3>>(Library::grouped_e4m3),
    entry<GroupedBlocks>(Library::grouped_e4m3_blocks),
};

}  // namespace qk::cuda::cutlass_gemm::hopper
