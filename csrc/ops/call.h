// One operator call: checks its tensors, allocates on their device, and launches on that device's backend.
//
// Anything may be passed to torch.ops.qkernels, so this layer trusts nothing that Python checked. A bad
// argument throws std::invalid_argument, which reaches Python as a ValueError.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "cpu/runtime/backend.h"
#include "cuda/backend.h"
#include "ops/text.h"
#include "problems/attention.h"
#include "problems/cast.h"
#include "problems/product.h"

namespace qk::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorList = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
// A shape that is only looked at, and so not allocated.
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// For rows, columns and their product. It keeps every index computation far from overflow.
constexpr int64_t kMaxElements = int64_t{1} << 44;

Shape shape_of(const Tensor& tensor);
std::string describe(Sizes shape);
std::string describe(ScalarType dtype);

struct Matrix {
  int64_t rows, cols;
};

struct Batch {
  int64_t count, rows, cols;
};

class Call {
 public:
  // Every other tensor must be on the device of `first`.
  Call(const char* op, const char* first_name, const Tensor& first);

  const char* name() const { return op_; }

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    std::ostringstream message;
    ((message << op_ << ": ") << ... << pieces);
    throw std::invalid_argument(message.str());
  }

  // ---- Arguments

  DType float_dtype(const char* name, ScalarType dtype) const;
  void expect_dtype(const char* name, const Tensor& tensor, ScalarType dtype) const;
  void expect_shape(const char* name, const Tensor& tensor, Sizes shape) const;
  // The shape seen as [rows, K].
  Matrix matrix(const char* name, Sizes shape) const;
  // The shape as [E, N, K] if it is `batched`, and otherwise as one matrix.
  Batch batch(const char* name, Sizes shape, bool batched) const;

  // The tensor's elements in row-major order, copied if its strides need that. Valid while the call lives.
  const void* read(const char* name, const Tensor& tensor);
  // A tensor of four dimensions, copied only if its last is not contiguous. An axis of size 1 gets stride 0.
  const void* read_heads(const char* name, const Tensor& tensor, Strides& strides);
  Dense read_floats(const char* name, const Tensor& tensor);
  // A float32 tensor of any shape that has `count` elements.
  const float* read_fp32(const char* name, const Tensor& tensor, int64_t count);
  // An optional [length] tensor of floats.
  Dense read_vector(const char* name, const OptionalTensor& tensor, int64_t length);

  struct Region {
    const void* data;
    int64_t bytes;
    bool may_coincide = false;
  };

  // Memory that stands for `tensor`, holding its values if `keep` is set. It is the tensor's own unless that
  // has gaps or overlaps one of `inputs`; then launch() copies the result back.
  void* write(const char* name, const Tensor& tensor, bool keep, std::initializer_list<Region> inputs);

  // ---- Results

  Tensor empty(Sizes shape, ScalarType dtype) const;
  // The same with the last size replaced, or added to a shape of ().
  Tensor empty(Sizes shape, int64_t cols, ScalarType dtype) const;

  // Uninitialised memory on the device, aligned to 64 bytes at least. Valid while the call lives.
  uint8_t* temporary(int64_t bytes);

  // Frees, when it ends, what was read or made temporary while it lived.
  class Scope {
   public:
    explicit Scope(Call& call) : call_(call), kept_(call.kept_.size()), spare_used_(call.spare_used_) {}
    ~Scope() {
      call_.kept_.erase(call_.kept_.begin() + kept_, call_.kept_.end());
      call_.spare_used_ = spare_used_;
    }

   private:
    Call& call_;
    const size_t kept_;
    const int64_t spare_used_;
  };

  template <class Problem>
  void launch(const Problem& problem) {
    is_cuda_ ? launch_on_cuda(problem) : launch_on_cpu(problem);
    copy_back();
  }

  // For problems that only the CPU has. An operator that used write() ends with copy_back().
  template <class Problem>
  void launch_on_cpu(const Problem& problem) {
    const cpu::Device device = cpu_device();
    const int64_t bytes = scratch_bytes(problem, device);
    // Not a temporary(): a batch launches once for each matrix, and would keep every scratch.
    if (fits_in_spare(bytes)) return run(problem, device, spare_ + spare_used_);
    run(problem, device, cpu_scratch(bytes));
  }

  void copy_back();

  // See cuda::swizzled_bytes(). It is 0 on a CPU.
  int64_t swizzled_bytes(const Product& problem) const;

 private:
  class CudaHost final : public cuda::Host {
   public:
    explicit CudaHost(const Call& call) : call_(call) {}
    void* allocate(int64_t bytes) override;
    void warn(const std::string& message) override;

   private:
    const Call& call_;
    std::vector<Tensor> kept_;
  };

  // The scratch is freed once the work is enqueued: torch's allocator reuses it in the same stream's order.
  template <class Problem>
  void launch_on_cuda([[maybe_unused]] const Problem& problem) const {
#ifdef QK_WITH_CUDA
    const torch::stable::accelerator::DeviceGuard guard(device_index_);
    CudaHost host(*this);
    const cuda::Device device = admit(problem, cuda_device(), host);
    const int64_t bytes = scratch_bytes(problem, device);
    if (bytes == 0) return run(problem, device, nullptr);
    run(problem, device, empty({bytes}, ScalarType::Byte).mutable_data_ptr());
#endif
  }

  bool fits_in_spare(int64_t bytes) const {
    return bytes <= static_cast<int64_t>(sizeof(spare_)) - spare_used_;
  }
  void* cpu_scratch(int64_t bytes);
  static cpu::Device cpu_device();
  cuda::Device cuda_device() const;
  void check_tensor(const char* name, const Tensor& tensor) const;
  Tensor copy_of(const Tensor& tensor) const;

  const char* op_;
  const char* first_name_;
  bool is_cuda_;
  int32_t device_index_;
  std::vector<Tensor> kept_;
  OptionalTensor scratch_;  // The largest so far. Each launch on a CPU is over before the next.
  int64_t scratch_bytes_ = 0;
  std::vector<std::pair<Tensor, Tensor>> pending_;  // Each tensor to write, and what stands for it.
  // Allocating would be a tenth of a small call's time.
  alignas(64) uint8_t spare_[32768];
  int64_t spare_used_ = 0;
};

// Defines operators that share their arguments and results.
template <class Library>
void define(Library& library, std::initializer_list<const char*> names, const std::string& signature) {
  for (const char* name : names) library.def((name + signature).c_str());
}

}  // namespace qk::ops

// Registers the operators that `bind(library)` names, for both devices: a kernel finds its device from its
// Call.
#define QK_IMPLEMENT_OPERATORS(bind)                                   \
  STABLE_TORCH_LIBRARY_IMPL(qkernels, CPU, library) { bind(library); } \
  STABLE_TORCH_LIBRARY_IMPL(qkernels, CUDA, library) { bind(library); }
