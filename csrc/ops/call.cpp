#include "ops/call.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <utility>

#include "ops/warn.h"

namespace qk::ops {
namespace {

// Python sees a MemoryError with this text, and qkernels.ops.call makes it torch's OutOfMemoryError.
struct OutOfMemory : std::bad_alloc {
  std::string message;
  explicit OutOfMemory(std::string text) : message(std::move(text)) {}
  const char* what() const noexcept override { return message.c_str(); }
};

std::string device_name(bool is_cuda, int32_t index) {
  return is_cuda ? "cuda:" + std::to_string(index) : "cpu";
}

// Sizes or strides, on the stack unless there are many. Allocating would show in a small call's time.
class Dimensions {
 public:
  explicit Dimensions(size_t count) : many_(count > std::size(few_) ? count : 0) {}
  int64_t* data() { return many_.empty() ? few_ : many_.data(); }

 private:
  int64_t few_[8];
  Shape many_;
};

int64_t bytes_in(const Tensor& tensor) {
  return tensor.numel() * static_cast<int64_t>(tensor.element_size());
}

// Faulting in a fresh tensor 4 kB at a time costs several times more than computing it.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const int64_t bytes = bytes_in(tensor);
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const uintptr_t data = reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr());
  const uintptr_t begin = (data + kHugePage - 1) / kHugePage * kHugePage,
                  end = (data + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Advice: it may be declined.
#endif
}

// Linking libtorch_cuda would stop the module from loading under a CPU-only torch. A CUDA tensor means that
// torch has loaded it. dlsym also searches the libraries that it depends on, cuBLAS among them.
void* find_in_torch_cuda(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  if (void* function = library != nullptr ? dlsym(library, name) : nullptr) return function;
  throw std::runtime_error(std::string("qkernels: libtorch_cuda.so does not provide ") + name);
}

}  // namespace

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

std::string describe(Sizes shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

std::string describe(ScalarType dtype) {
  static const std::pair<ScalarType, const char*> kNames[] = {
      {ScalarType::Float, "float32"}, {ScalarType::Half, "float16"}, {ScalarType::Double, "float64"},
      {ScalarType::Byte, "uint8"},    {ScalarType::Char, "int8"},    {ScalarType::Short, "int16"},
      {ScalarType::Int, "int32"},     {ScalarType::Long, "int64"}};
  std::string name = torch::headeronly::toString(dtype);
  for (const auto& [type, python_name] : kNames) {
    if (type == dtype) name = python_name;
  }
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  return "torch." + name;
}

Call::Call(const char* op, const char* first_name, const Tensor& first)
    : op_(op), first_name_(first_name), is_cuda_(first.is_cuda()), device_index_(first.get_device_index()) {
#ifndef QK_WITH_CUDA
  if (is_cuda_) {
    fail(first_name, " is on ", device_name(true, device_index_),
         ", but this build of qkernels has no CUDA kernels; install a CUDA wheel, or build with "
         "QKERNELS_CUDA=1");
  }
#endif
}

DType Call::float_dtype(const char* name, ScalarType dtype) const {
  if (dtype == ScalarType::Float) return DType::float32;
  if (dtype == ScalarType::Half) return DType::float16;
  if (dtype == ScalarType::BFloat16) return DType::bfloat16;
  fail(name, " is ", describe(dtype), "; it must be torch.float32, torch.float16 or torch.bfloat16");
}

void Call::expect_dtype(const char* name, const Tensor& tensor, ScalarType dtype) const {
  if (tensor.scalar_type() != dtype)
    fail(name, " is ", describe(tensor.scalar_type()), "; it must be ", describe(dtype));
}

void Call::expect_shape(const char* name, const Tensor& tensor, Sizes shape) const {
  const auto sizes = tensor.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    fail(name, " has shape ", describe(tensor.sizes()), "; it must be ", describe(shape));
  }
}

Matrix Call::matrix(const char* name, Sizes shape) const {
  const int64_t cols = shape.empty() ? 1 : shape.back();
  double rows = 1;  // Exact within the limit, and it cannot wrap beyond.
  for (size_t i = 0; i + 1 < shape.size(); ++i) rows *= static_cast<double>(shape[i]);
  if (cols < 0 || cols > kMaxElements || !(rows * std::max<int64_t>(cols, 1) <= kMaxElements)) {
    fail(name, " has shape ", describe(shape), "; the limit is 2^44 elements, rows or columns");
  }
  return {static_cast<int64_t>(rows), cols};
}

Batch Call::batch(const char* name, Sizes shape, bool batched) const {
  const Matrix all = matrix(name, shape);
  if (!batched) return {1, all.rows, all.cols};
  if (shape.size() != 3) fail(name, " has shape ", describe(shape), "; a batched tensor is [E, N, K]");
  // An empty batch would hide how large the other sizes are.
  matrix(name, {std::max<int64_t>(shape[0], 1), std::max<int64_t>(shape[1], 1), shape[2]});
  return {shape[0], shape[1], shape[2]};
}

void Call::check_tensor(const char* name, const Tensor& tensor) const {
  if (tensor.is_cuda() != is_cuda_ || (is_cuda_ && tensor.get_device_index() != device_index_)) {
    fail(first_name_, " is on ", device_name(is_cuda_, device_index_), " but ", name, " is on ",
         device_name(tensor.is_cuda(), tensor.get_device_index()), "; they must share a device");
  }
  if (tensor.numel() == 0) return;
  // FSDP and others free a tensor's storage and leave its shape.
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset(), storage_bytes = 0;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  aoti_torch_get_storage_size(tensor.get(), &storage_bytes);
  if (last >= storage_bytes / static_cast<int64_t>(tensor.element_size())) {
    fail(name, " has shape ", describe(tensor.sizes()), " but only ", storage_bytes, " bytes of storage");
  }
}

Tensor Call::copy_of(const Tensor& tensor) const {
  Tensor copy = empty(tensor.sizes(), tensor.scalar_type());
  torch::stable::copy_(copy, tensor);
  return copy;
}

const void* Call::read(const char* name, const Tensor& tensor) {
  check_tensor(name, tensor);
  const void* data = tensor.const_data_ptr();
  // torch.frombuffer can place elements off their natural alignment.
  if (tensor.is_contiguous() && reinterpret_cast<uintptr_t>(data) % tensor.element_size() == 0) return data;
  return kept_.emplace_back(copy_of(tensor)).const_data_ptr();
}

const void* Call::read_heads(const char* name, const Tensor& tensor, Strides& strides) {
  check_tensor(name, tensor);
  const bool in_place = (tensor.size(3) <= 1 || tensor.stride(3) == 1) &&
                        reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % tensor.element_size() == 0;
  const Tensor& source = in_place ? tensor : kept_.emplace_back(copy_of(tensor));
  const auto sizes = source.sizes(), steps = source.strides();
  const auto stride = [&](int axis) { return sizes[axis] == 1 ? 0 : steps[axis]; };
  strides = {stride(0), stride(1), stride(2)};
  return source.const_data_ptr();
}

Dense Call::read_floats(const char* name, const Tensor& tensor) {
  const DType dtype = float_dtype(name, tensor.scalar_type());
  return {read(name, tensor), dtype};
}

const float* Call::read_fp32(const char* name, const Tensor& tensor, int64_t count) {
  expect_dtype(name, tensor, ScalarType::Float);
  if (tensor.numel() != count) {
    fail(name, " has shape ", describe(tensor.sizes()), "; it must hold ", count,
         count == 1 ? " value" : " values");
  }
  return static_cast<const float*>(read(name, tensor));
}

Dense Call::read_vector(const char* name, const OptionalTensor& tensor, int64_t length) {
  if (!tensor) return {};
  expect_shape(name, *tensor, {length});
  return read_floats(name, *tensor);
}

void* Call::write(const char* name, const Tensor& tensor, bool keep, std::initializer_list<Region> inputs) {
  check_tensor(name, tensor);
  if (tensor.is_contiguous()) {
    void* data = tensor.mutable_data_ptr();
    const uintptr_t begin = reinterpret_cast<uintptr_t>(data), end = begin + bytes_in(tensor);
    const auto collides = [&](const Region& input) {
      const uintptr_t other = reinterpret_cast<uintptr_t>(input.data);
      return other < end && begin < other + input.bytes && !(input.may_coincide && other == begin);
    };
    if (begin % tensor.element_size() == 0 && std::none_of(inputs.begin(), inputs.end(), collides))
      return data;
  }
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.size(i) > 1 && tensor.stride(i) == 0)
      fail(name, " is expanded, so its elements share memory; clone it");
  }
  const Tensor stand_in = keep ? copy_of(tensor) : empty(tensor.sizes(), tensor.scalar_type());
  pending_.emplace_back(tensor, stand_in);
  return stand_in.mutable_data_ptr();
}

void Call::copy_back() {
  for (auto& [tensor, stand_in] : pending_) torch::stable::copy_(tensor, stand_in);
  pending_.clear();
}

// Through the C shim, which is quicker than torch::stable::empty and reports failure without throwing.
Tensor Call::empty(Sizes shape, ScalarType dtype) const {
  Dimensions memory(shape.size());
  int64_t* const strides = memory.data();
  uint64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0; stride *= std::max<int64_t>(shape[i], 1))
    strides[i] = static_cast<int64_t>(stride);
  const int32_t shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const int32_t device = is_cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(), strides, shim_dtype, device,
                               device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    throw OutOfMemory(std::string(op_) + ": out of memory on " + device_name(is_cuda_, device_index_) +
                      " for " + describe(dtype) + " of shape " + describe(shape) +
                      (is_cuda_ ? ", or an earlier CUDA error left it unusable" : ""));
  }
  Tensor tensor(handle);
  if (!is_cuda_) prefer_huge_pages(tensor);
  return tensor;
}

Tensor Call::empty(Sizes shape, int64_t cols, ScalarType dtype) const {
  const size_t count = std::max<size_t>(shape.size(), 1);
  Dimensions sizes(count);
  std::copy(shape.begin(), shape.end(), sizes.data());
  sizes.data()[count - 1] = cols;
  return empty(Sizes(sizes.data(), count), dtype);
}

uint8_t* Call::temporary(int64_t bytes) {
  if (is_cuda_ || !fits_in_spare(bytes))
    return static_cast<uint8_t*>(kept_.emplace_back(empty({bytes}, ScalarType::Byte)).mutable_data_ptr());
  return spare_ + std::exchange(spare_used_, spare_used_ + round_up(bytes, 64));
}

void* Call::cpu_scratch(int64_t bytes) {
  if (bytes > scratch_bytes_) {
    scratch_.reset();
    scratch_ = empty({bytes}, ScalarType::Byte);
    scratch_bytes_ = bytes;
  }
  return scratch_->mutable_data_ptr();
}

cpu::Device Call::cpu_device() {
  const auto parallel = [](int64_t count, cpu::Device::Work work, void* context) {
    if (torch_parallel_for(0, count, 1, work, context) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("qkernels: torch could not run a kernel on its threads");
    }
  };
  return {std::max<int64_t>(1, torch::stable::get_num_threads()), parallel, cpu::active_isa()};
}

void* Call::CudaHost::allocate(int64_t bytes) {
  return kept_.emplace_back(call_.empty({bytes}, ScalarType::Byte)).mutable_data_ptr();
}

void Call::CudaHost::warn(const std::string& message) { warn_in_python(message); }

cuda::Device Call::cuda_device() const {
  using GetStream = int32_t(int32_t device, void** stream);
  static const auto get_stream =
      reinterpret_cast<GetStream*>(find_in_torch_cuda("aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (get_stream(device_index_, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(std::string(op_) + ": libtorch_cuda.so gave no current stream for " +
                             device_name(true, device_index_));
  }
  return {device_index_, stream, find_in_torch_cuda};
}

int64_t Call::swizzled_bytes([[maybe_unused]] const Product& problem) const {
#ifdef QK_WITH_CUDA
  if (is_cuda_) {
    const torch::stable::accelerator::DeviceGuard guard(device_index_);
    CudaHost host(*this);
    return cuda::swizzled_bytes(problem, admit(problem, cuda_device(), host));
  }
#endif
  return 0;
}

}  // namespace qk::ops
