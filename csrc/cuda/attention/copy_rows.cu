// Moves codes and scales between a cache's pages and a matrix. A thread copies one word, or one byte.
#include "cuda/common/divider.h"
#include "cuda/common/vector_io.cuh"

namespace qk::cuda {
namespace {

template <class Unit>
__global__ void __launch_bounds__(kVectorThreads)
    copy_rows(const __grid_constant__ CopyRows p, const __grid_constant__ Divider row_bytes) {
  const int64_t byte = thread_number() * sizeof(Unit), row = row_bytes.quotient(byte),
                col = byte - row * p.bytes;
  if (row >= p.rows) return;
  *reinterpret_cast<Unit*>(p.to + row * p.to_step + col) =
      *reinterpret_cast<const Unit*>(p.from + row * p.from_step + col);
}

}  // namespace

int64_t scratch_bytes(const CopyRows&, const Device&) { return 0; }

void run(const CopyRows& p, const Device& device, void*) {
  const bool words =
      (p.bytes | p.from_step | p.to_step) % 4 == 0 && is_aligned(p.from, 4) && is_aligned(p.to, 4);
  launch("copy_rows", words ? copy_rows<uint32_t> : copy_rows<uint8_t>,
         thread_for_each(p.rows * p.bytes / (words ? 4 : 1)), device, p, Divider(p.bytes));
}

}  // namespace qk::cuda
