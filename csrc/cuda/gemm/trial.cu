// The operands have few significant bits and their scales are powers of two, so every sum is exact in any
// order and on any tensor core. The two results must then be equal, and no tolerance can hide a wrong term.
#include "cuda/gemm/trial.h"

#include <cstring>
#include <random>
#include <stdexcept>
#include <vector>

#include "cuda/common/launch.cuh"
#include "formats/scale.h"

namespace qk::cuda {
namespace {

// Every edge is ragged, and k wraps the deepest pipeline. Told that the card has so few multiprocessors,
// Hopper's persistent kernels give each block several tiles.
constexpr int64_t kRows = 301, kFewRows = 75, kCublasRows = 515, kCols = 264, kDepth = 19 * 128 + 32;
constexpr int kMultiprocessors = 4;
// An empty expert, a single row, a second tile, and rows left over.
const std::vector<int32_t> kOffsets{0, 1, 150, 290};

constexpr Format format_of(const Element& element, int64_t rows, int64_t cols,
                           const ScaleType& scale = kFp32Scale) {
  return {element, rows, cols, scale, ScaleRule::floor};
}

struct Case {
  const char* name;
  std::optional<Format> x;  // Or else it is of the first output's dtype, and every output has a bias.
  Format w;
  std::vector<DType> outs;
  int64_t m = kRows;
  bool grouped = false;
};

Case case_for(Library kernel) {
  const Format int8 = format_of(kInt8, 1, kWholeAxis), e4m3 = format_of(kE4m3, 1, kWholeAxis);
  const Format groups = format_of(kE4m3, 1, 128), blocks = format_of(kE4m3, 128, 128);
  const Format nvfp4 = format_of(kE2m1, 1, 16, {ScaleKind::two_level, kE4m3});
  const Format mxfp4 = format_of(kE2m1, 1, 32, kE8m0Scale), mxfp8 = format_of(kE4m3, 1, 32, kE8m0Scale);
  const Format int4 = format_of(integer_element(4), 1, 128, kFp16Scale);
  const std::vector<DType> both{DType::bfloat16, DType::float16};
  switch (kernel) {
    case Library::int8:
      return {"int8", int8, int8, both};
    case Library::e4m3:
      return {"e4m3", e4m3, e4m3, both};
    case Library::int8_to_fp32:
      return {"int8_to_fp32", int8, int8, {DType::float32}};
    case Library::e4m3_to_fp32:
      return {"e4m3_to_fp32", e4m3, e4m3, {DType::float32}};
    case Library::int8_few_rows:
      return {"int8_few_rows", int8, int8, both, kFewRows};
    case Library::e4m3_few_rows:
      return {"e4m3_few_rows", e4m3, e4m3, both, kFewRows};
    case Library::e4m3_blocks:
      return {"e4m3_blocks", groups, blocks, both};
    case Library::grouped_int8:
      return {"grouped_int8", int8, int8, both, kRows, true};
    case Library::grouped_e4m3:
      return {"grouped_e4m3", e4m3, e4m3, both, kRows, true};
    case Library::grouped_e4m3_blocks:
      return {"grouped_e4m3_blocks", groups, blocks, both, kRows, true};
    case Library::nvfp4:
      return {"nvfp4", nvfp4, nvfp4, both};
    case Library::mxfp4:
      return {"mxfp4", mxfp4, mxfp4, both};
    case Library::mxfp8:
      return {"mxfp8", mxfp8, mxfp8, both};
    case Library::cublas_bfloat:
      return {"cublas_bfloat", std::nullopt, int4, {DType::bfloat16, DType::float32}, kCublasRows};
    case Library::cublas_half:
      return {"cublas_half", std::nullopt, int4, {DType::float16, DType::float32}, kCublasRows};
  }
  throw std::logic_error("qkernels: a library's kernel has no trial");
}

// Draws operands and copies them to the device.
class Maker {
 public:
  Maker(const Device& device, Host& host) : device_(device), host_(host) {}

  template <class T>
  T* upload(const std::vector<T>& values) {
    void* to = host_.allocate(values.size() * sizeof(T));
    // From pageable memory, it has read the values when it returns.
    check(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice,
                          static_cast<cudaStream_t>(device_.stream)),
          "checking a kernel", device_);
    return static_cast<T*>(to);
  }

  Dense dense(DType dtype, int64_t count) {
    if (dtype == DType::float32) return {upload(draw<float>(count, [&] { return small(); })), dtype};
    const auto code = [&] { return dtype == DType::float16 ? encode_half(small()) : encode_bfloat(small()); };
    return {upload(draw<uint16_t>(count, code)), dtype};
  }

  // The first of `count` matrices.
  Quantized quantized(const Format& format, int64_t count, int64_t rows) {
    const Element& e = format.element;
    const auto code = [&]() -> int32_t {
      if (e.kind == ElementKind::integer) return static_cast<int32_t>(random_() >> 8);
      return e.bits == 8 ? encode_float(small(), e)
                         : encode_float(small(), e) | encode_float(small(), e) << 4;
    };
    // Small enough that no result overflows fp16.
    const auto power = [&] { return (e == kInt8 ? 0x1p-6f : 0.5f) * static_cast<float>(1 << random_() % 3); };
    const auto byte = [&] {
      return format.scale.is_two_level() ? encode_float(power(), kE4m3) : bits_of(power()) >> 23;
    };

    Quantized q{{}, layout_of(format, rows, kDepth)};
    const int64_t blocks = count * q.layout.blocks();
    q.data = upload(draw<uint8_t>(count * rows * q.layout.row_bytes, code));
    if (format.scale.is_fp32()) {
      q.scale = upload(draw<float>(blocks, power));
    } else if (format.scale == kFp16Scale) {
      q.scale = upload(draw<uint16_t>(blocks, [&] { return encode_half(power()); }));
    } else {
      q.scale = upload(draw<uint8_t>(blocks, byte));
    }
    if (format.scale.is_two_level()) q.global_scale = upload(std::vector<float>(count, 0.5f));
    return q;
  }

 private:
  // A product of two has 6 bits, so 128 of those fit the 14 bits of an FP8 sum. With scales that span 4 more,
  // a whole row fits fp32's 24.
  float small() {
    constexpr float kValues[] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f};
    return kValues[random_() % std::size(kValues)];
  }

  template <class T, class Next>
  static std::vector<T> draw(int64_t count, Next next) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(next());
    return values;
  }

  const Device& device_;
  Host& host_;
  std::minstd_rand random_;
};

// A case's two dtypes also differ in the other arguments that a kernel reads at run time. The second has one
// scale for the tensor in place of one for each row, a bias and an activation.
GroupedProduct make_problem(const Case& c, DType out, Maker& maker) {
  const bool second = out != c.outs.front();
  const auto varied = [&](Format format) {
    if (second && format.block_cols == kWholeAxis) format.block_rows = kWholeAxis;
    return format;
  };
  const int64_t matrices = c.grouped ? kOffsets.size() : 1;
  Product p{c.m, kCols, kDepth, c.x.has_value()};
  if (c.x) {
    p.x = maker.quantized(varied(*c.x), 1, p.m);
  } else {
    p.x_dense = maker.dense(c.outs.front(), p.m * p.k);
  }
  p.w = maker.quantized(varied(c.w), matrices, p.n);
  if (out == c.outs.back() || !c.x) p.bias = maker.dense(out, matrices * p.n);
  p.activation = second ? Activation::relu : Activation::none;
  p.out_dtype = out;
  return {p, c.grouped ? matrices : 0, c.grouped ? maker.upload(kOffsets) : nullptr};
}

// The output starts as NaN, so an element that was not written equals nothing.
std::vector<float> solve(GroupedProduct problem, const Target& target, const Device& device, Host& host,
                         Maker& maker) {
  Product& p = problem.all;
  const auto stream = static_cast<cudaStream_t>(device.stream);
  std::vector<uint16_t> halves(p.m * p.n * size_of(p.out_dtype) / 2, 0xFFFF);
  p.out = maker.upload(halves);
  const int64_t bytes = product_scratch_bytes(problem, target);
  run_product(problem, target, device, bytes == 0 ? nullptr : host.allocate(bytes));
  check(cudaMemcpyAsync(halves.data(), p.out, 2 * halves.size(), cudaMemcpyDeviceToHost, stream),
        "checking a kernel", device);
  check(cudaStreamSynchronize(stream), "checking a kernel", device);

  std::vector<float> values(p.m * p.n);
  if (p.out_dtype == DType::float32) {
    memcpy(values.data(), halves.data(), 2 * halves.size());
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = p.out_dtype == DType::float16 ? decode_half<float>(halves[i]) : decode_bfloat(halves[i]);
  return values;
}

}  // namespace

const char* name_of(Library kernel) { return case_for(kernel).name; }

std::optional<std::string> try_kernel(Library kernel, const Device& device, Host& host) {
  const BesideCaptures relaxed;
  const Case c = case_for(kernel);
  Maker maker(device, host);
  // The few-rows kernels are chosen only where large tiles would not fill the card.
  const Target own{info_of(device).arch, kMultiprocessors, 0};
  const Target tried{own.arch, c.m == kFewRows ? 2 * kMultiprocessors : kMultiprocessors, set_of(kernel)};
  for (const DType out : c.outs) {
    const GroupedProduct problem = make_problem(c, out, maker);
    if (!uses_library(plan_product(problem.all, problem.groups, tried)))
      throw std::logic_error(std::string("qkernels: the trial of ") + c.name + " does not reach it");
    // First, so that an error left by the caller's earlier work is not held against the kernel.
    const std::vector<float> expected = solve(problem, own, device, host, maker);
    std::vector<float> got;
    try {
      got = solve(problem, tried, device, host, maker);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    size_t wrong = 0;
    for (size_t i = 0; i < got.size(); ++i) wrong += !(got[i] == expected[i]);
    if (wrong != 0)
      return std::to_string(wrong) + " of " + std::to_string(got.size()) + " results were wrong";
  }
  return std::nullopt;
}

}  // namespace qk::cuda
