// Division by a number that is fixed for a launch. A GPU has no integer divider: `/` on 64 bits is a call of
// about a hundred instructions, and this is a multiplication and a shift.
#pragma once

#include "formats/format.h"

namespace qk::cuda {

// With 2^shift >= divisor, the factor is 2^(63 + shift) / divisor rounded up. Its error is under 1, so that
// of a quotient is under 1 / divisor for every dividend below 2^63: too little to reach the next integer.
class Divider {
 public:
  explicit Divider(int64_t divisor = 1) : divisor_(divisor) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(divisor)) ++shift_;
    factor_ = static_cast<uint64_t>(((__uint128_t{1} << (63 + shift_)) + divisor - 1) / divisor);
  }

  QK_INLINE int64_t divisor() const { return divisor_; }

  QK_INLINE int64_t quotient(int64_t dividend) const {
    const uint64_t doubled = static_cast<uint64_t>(dividend) << 1;
#ifdef __CUDA_ARCH__
    return static_cast<int64_t>(__umul64hi(doubled, factor_) >> shift_);
#else
    return static_cast<int64_t>((__uint128_t{doubled} * factor_) >> (64 + shift_));
#endif
  }

  QK_INLINE int64_t remainder(int64_t dividend) const { return dividend - quotient(dividend) * divisor_; }

 private:
  int64_t divisor_;
  uint64_t factor_;
  int shift_ = 0;
};

// Finds the block, and so the scale, of an element of a matrix that is not empty.
class BlockFinder {
 public:
  explicit BlockFinder(const Layout& layout)
      : cols_(layout.cols),
        block_rows_(layout.block_rows),
        block_cols_(layout.block_cols),
        run_(layout.block_rows * layout.block_cols),
        col_blocks_(layout.col_blocks),
        blocks_are_runs_(layout.col_blocks == 1 ||
                         (layout.block_rows == 1 && layout.cols % layout.block_cols == 0)) {}

  QK_INLINE const Divider& cols() const { return cols_; }

  QK_INLINE int64_t at(int64_t row, int64_t col) const {
    return block_rows_.quotient(row) * col_blocks_ + block_cols_.quotient(col);
  }

  // `index` is row * cols + col.
  QK_INLINE int64_t at(int64_t index) const {
    if (blocks_are_runs_) return run_.quotient(index);
    const int64_t row = cols_.quotient(index);
    return at(row, index - row * cols_.divisor());
  }

 private:
  Divider cols_, block_rows_, block_cols_, run_;
  int64_t col_blocks_;
  bool blocks_are_runs_;  // Each block is one stretch of memory.
};

}  // namespace qk::cuda
