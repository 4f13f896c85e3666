// The operators behind qkernels.compat.modelopt.
#include "compat/modelopt/cuda.h"

#include "ops/call.h"

namespace qk::ops {
namespace {

using namespace modelopt;
using Axis = std::optional<int64_t>;

// ModelOpt asserts on the device. Only on the CPU can the values be checked without waiting for them; a GPU
// gives NaN instead.
template <class Word>
bool holds_negative(const void* data, int64_t count, Word infinity) {
  constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
  Word found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Word bits;
    memcpy(&bits, static_cast<const char*>(data) + i * sizeof(Word), sizeof(Word));
    found |= static_cast<Word>(bits - kSign - 1) < infinity;
  }
  return found != 0;
}

bool holds_negative(Dense x, int64_t count) {
  if (x.dtype == DType::float32) return holds_negative<uint32_t>(x.data, count, kInfBits);
  return holds_negative<uint16_t>(x.data, count, x.dtype == DType::float16 ? 0x7C00 : 0x7F80);
}

// Without an axis, the entries of `amax` take equal runs of `x`.
FakeCast read_fake_cast(Call& call, const Tensor& x, const Tensor& amax, Axis axis) {
  const Shape shape = shape_of(x);
  call.matrix("inputs", shape);
  FakeCast p{};
  p.count = x.numel();
  p.amax_count = amax.numel();
  if (axis) {
    if (*axis < -x.dim() || *axis >= x.dim())
      call.fail("axis is ", *axis, ", but inputs has shape ", describe(shape));
    const int64_t index = *axis < 0 ? *axis + x.dim() : *axis;
    if (p.amax_count != shape[index]) {
      call.fail("amax has shape ", describe(amax.sizes()), "; axis ", *axis, " needs ", shape[index],
                " values");
    }
    p.run = p.count;
    for (int64_t i = 0; i <= index && p.count > 0; ++i) p.run /= shape[i];
  } else if (p.amax_count > 0 && p.count % p.amax_count == 0) {
    p.run = p.count / p.amax_count;
  } else {
    call.fail("amax has shape ", describe(amax.sizes()), "; its size must divide the ", p.count, " inputs");
  }
  p.x = call.read_floats("inputs", x);
  p.amax = call.read_fp32("amax", amax, p.amax_count);
  return p;
}

FakeCast read_fake_int(Call& call, const Tensor& x, const Tensor& amax, Axis axis, int64_t bits,
                       bool is_unsigned, bool narrow_range) {
  const int64_t fewest = is_unsigned ? 1 : 2;
  if (bits < fewest || bits > 32) call.fail("num_bits is ", bits, "; it must be from ", fewest, " to 32");
  if (!axis) call.read_fp32("amax", amax, 1);
  FakeCast p = read_fake_cast(call, x, amax, axis);
  p.high = static_cast<float>((int64_t{1} << (bits - 1 + is_unsigned)) - 1);
  p.low = -(p.high + !narrow_range);
  p.is_unsigned = is_unsigned;
  if (x.is_cuda()) return p;
  if (holds_negative({p.amax}, p.amax_count)) call.fail("amax holds a negative value; it is a magnitude");
  if (is_unsigned && holds_negative(p.x, p.count))
    call.fail("inputs holds a negative value, but unsigned is set");
  return p;
}

template <class Problem>
Tensor launch_like(Call& call, const Tensor& x, Problem p) {
  Tensor out = call.empty(x.sizes(), x.scalar_type());
  p.out = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch(p);
  return out;
}

Tensor fake_int(const Tensor& x, const Tensor& amax, Axis axis, int64_t bits, bool is_unsigned,
                bool narrow_range) {
  Call call(axis ? "fake_tensor_quant_with_axis" : "fake_tensor_quant", "inputs", x);
  return launch_like(call, x, read_fake_int(call, x, amax, axis, bits, is_unsigned, narrow_range));
}

void fake_int_in_place(const Tensor& x, const Tensor& amax, int64_t bits, bool is_unsigned,
                       bool narrow_range) {
  Call call("fake_tensor_quant_", "inputs", x);
  FakeCast p = read_fake_int(call, x, amax, std::nullopt, bits, is_unsigned, narrow_range);
  p.out = call.write("inputs", x, false, {{p.amax, sizeof(float)}});
  if (p.count > 0) call.launch(p);
}

Tensor fake_fp8(const Tensor& x, const Tensor& amax, Axis axis, double tiny_amax, double zero_threshold) {
  Call call(axis ? "fake_e4m3fy_with_axis" : "fake_e4m3fy", "inputs", x);
  FakeCast p = read_fake_cast(call, x, amax, axis);
  p.is_e4m3 = true;
  p.tiny_amax = static_cast<float>(tiny_amax);
  p.zero_threshold = static_cast<float>(zero_threshold);
  return launch_like(call, x, p);
}

Nibbles read_nibbles(Call& call, int64_t count, const Tensor& scales, int64_t block, bool is_nf4) {
  if (block <= 0 || block % 2 != 0 || count % block != 0) {
    call.fail("block_size is ", block, "; it must be positive and even, and divide the ", count, " elements");
  }
  return {is_nf4, count, block, call.read_fp32("scales", scales, count / block)};
}

Tensor pack(const Tensor& x, const Tensor& scales, int64_t block, bool is_nf4) {
  Call call(is_nf4 ? "NF4_quantize" : "INT4_quantize", "the input", x);
  call.matrix("the input", x.sizes());
  Pack p{read_nibbles(call, x.numel(), scales, block, is_nf4), call.read_floats("the input", x), nullptr};
  Tensor data = call.empty({p.count / 2}, ScalarType::Byte);
  p.data = static_cast<uint8_t*>(data.mutable_data_ptr());
  if (p.count > 0) call.launch(p);
  return data;
}

Tensor unpack(const Tensor& data, const Tensor& scales, int64_t block, bool is_nf4, ScalarType dtype) {
  const char* name = "the packed data";
  Call call(is_nf4 ? "NF4_dequantize" : "INT4_dequantize", name, data);
  call.matrix(name, data.sizes());
  call.expect_dtype(name, data, ScalarType::Byte);
  Unpack p{read_nibbles(call, 2 * data.numel(), scales, block, is_nf4),
           static_cast<const uint8_t*>(call.read(name, data)), nullptr, call.float_dtype("dtype", dtype)};
  Tensor out = call.empty({p.count}, dtype);
  p.out = out.mutable_data_ptr();
  if (p.count > 0) call.launch(p);
  return out;
}

// E8M0 has no row, and gets one that is never used.
Type type_of(const char* name, int64_t number) {
  if (number < 0 || number > kE8m0Type) {
    throw std::invalid_argument(name + (" is " + std::to_string(number)) + "; it must be a member of Types");
  }
  return number == kE8m0Type ? Type{} : kTypes[number];
}

Tensor block_cast(const Tensor& x, int64_t block, int64_t format, int64_t scale_format,
                  const OptionalTensor& global_amax) {
  Call call("fused_amax_convert", "inputs", x);
  if (block != 8 && block != 16 && block != 32)
    call.fail("block_size is ", block, "; it must be 8, 16 or 32");
  if (format == kE8m0Type) call.fail("format is E8M0, which is only a scale_format");
  const auto [rows, cols] = call.matrix("inputs", x.sizes());
  BlockCast p{call.read_floats("inputs", x),
              nullptr,
              rows,
              cols,
              static_cast<int32_t>(block),
              type_of("fused_amax_convert: format", format),
              scale_format == kE8m0Type,
              type_of("fused_amax_convert: scale_format", scale_format),
              nullptr,
              false};
  if (global_amax && !p.e8m0_scales) {
    p.global_per_row = global_amax->numel() != 1;
    p.global_amax = call.read_fp32("global_amax", *global_amax, p.global_per_row ? rows : 1);
  }
  if (!p.global_per_row && cols % block == 0)
    p.rows = 1, p.cols = rows * cols;  // Short rows cost nothing extra.
  return launch_like(call, x, p);
}

double round_number(double x, int64_t format) {
  const Type type = type_of("convert_to_exmy: format", format);
  return format == kE8m0Type ? 0.0f : round_to(static_cast<float>(x), type);
}

template <class Library>
void bind(Library& library) {
  library.impl("modelopt_fake_int", TORCH_BOX(&fake_int));
  library.impl("modelopt_fake_int_", TORCH_BOX(&fake_int_in_place));
  library.impl("modelopt_fake_e4m3", TORCH_BOX(&fake_fp8));
  library.impl("modelopt_pack", TORCH_BOX(&pack));
  library.impl("modelopt_unpack", TORCH_BOX(&unpack));
  library.impl("modelopt_block_cast", TORCH_BOX(&block_cast));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  library.def(
      "modelopt_fake_int(Tensor x, Tensor amax, int? axis, int num_bits, bool unsigned, bool narrow_range) "
      "-> Tensor");
  library.def(
      "modelopt_fake_int_(Tensor(a!) x, Tensor amax, int num_bits, bool unsigned, bool narrow_range) -> ()");
  library.def(
      "modelopt_fake_e4m3(Tensor x, Tensor amax, int? axis, float tiny_amax, float zero_threshold) -> "
      "Tensor");
  library.def("modelopt_pack(Tensor x, Tensor scales, int block_size, bool nf4) -> Tensor");
  library.def(
      "modelopt_unpack(Tensor data, Tensor scales, int block_size, bool nf4, ScalarType dtype) -> Tensor");
  library.def(
      "modelopt_block_cast(Tensor x, int block_size, int format, int scale_format, Tensor? global_amax) -> "
      "Tensor");
  library.def("modelopt_round(float x, int format) -> float");
}

QK_IMPLEMENT_OPERATORS(bind)

// It has no tensor to dispatch on.
STABLE_TORCH_LIBRARY_IMPL(qkernels, CompositeExplicitAutograd, library) {
  library.impl("modelopt_round", TORCH_BOX(&round_number));
}

}  // namespace qk::ops
