// Values to codes: quantize and fake_quantize. Also hadamard, which is quantize's rotation by itself.
#include "ops/arguments.h"
#include "ops/operators.h"

namespace qk::ops {
namespace {

// The cast of a later matrix in a batch.
Cast cast_of_matrix(const Cast& first, int64_t index, bool has_scale_per_matrix) {
  const auto advanced = [index](Call::Region region) {
    return static_cast<const uint8_t*>(region.data) + index * region.bytes;
  };
  Cast cast = first;
  cast.x.data = advanced(input_region(first));
  cast.out = first.out.of_matrix(first.layout, index);
  if (has_scale_per_matrix) cast.given.data = advanced(scale_region(first));
  if (first.given.zero_point_per_block) cast.given.zero_point += index * first.layout.blocks();
  return cast;
}

Tensor hadamard(const Tensor& x, int64_t size) {
  Call call("hadamard", "x", x);
  const int32_t checked_size = parse_rotation(call, "size", size, call.matrix("x", x.sizes()).cols);
  const Dense input = call.read_floats("x", x);
  Tensor out = call.empty(x.sizes(), x.scalar_type());
  if (out.numel() > 0) call.launch(Hadamard{input, out.numel(), checked_size, out.mutable_data_ptr()});
  return out;
}

template <class Library>
void bind(Library& library) {
  library.impl("quantize_v2", TORCH_BOX(&quantize));
  library.impl("fake_quantize_v2", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize_v2.no_grad", TORCH_BOX(&fake_quantize));
  library.impl("fake_quantize_into_v2", TORCH_BOX(&fake_quantize_into));
  library.impl("hadamard", TORCH_BOX(&hadamard));
  library.impl("hadamard.no_grad", TORCH_BOX(&hadamard));
}

}  // namespace

TensorList quantize(const Tensor& x, const Text& key, const OptionalTensor& scale,
                    const OptionalTensor& zero_point, const OptionalTensor& smooth,
                    std::optional<int64_t> rotate, bool batched) {
  Call call("quantize", "x", x);
  const Format format = parse_format(call, key);
  Cast cast = read_cast(call, x, format, scale, zero_point, batched);
  read_transforms(call, smooth, rotate, cast);
  TensorList parts = allocate_parts(call, x, batched, cast);
  const int64_t count = batched ? x.size(0) : 1;
  if (shares_no_scale(format, count, cast.layout.rows)) {
    if (batched) cast.layout = layout_of(format, count * cast.layout.rows, cast.layout.cols);
    call.launch(cast);
  } else if (cast.layout.blocks() > 0 || format.scale.is_two_level()) {
    const bool has_scale_per_matrix = scale && scale->numel() > 1;
    for (int64_t i = 0; i < count; ++i) call.launch(cast_of_matrix(cast, i, has_scale_per_matrix));
  }
  return parts;
}

Tensor fake_quantize(const Tensor& x, const Text& format, const OptionalTensor& scale,
                     const OptionalTensor& zero_point) {
  Call call("fake_quantize", "x", x);
  Cast cast = read_cast(call, x, parse_format(call, format), scale, zero_point);
  Tensor out = call.empty(x.sizes(), x.scalar_type());
  cast.values = out.mutable_data_ptr();
  if (out.numel() > 0) call.launch(cast);
  return out;
}

void fake_quantize_into(const Tensor& x, const Text& format, const OptionalTensor& scale,
                        const OptionalTensor& zero_point, const Tensor& out) {
  Call call("fake_quantize", "x", x);
  Cast cast = read_cast(call, x, parse_format(call, format), scale, zero_point);
  call.expect_dtype("out", out, x.scalar_type());
  call.expect_shape("out", out, x.sizes());
  Call::Region input = input_region(cast);
  input.may_coincide = true;
  cast.values = call.write("out", out, false, {input, scale_region(cast), zero_point_region(cast)});
  if (out.numel() > 0) call.launch(cast);
}

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string cast = "(Tensor x, str format, Tensor? scale, Tensor? zero_point";
  define(library, {"quantize_v2"}, cast + ", Tensor? smooth, int? rotate, bool batched) -> Tensor[]");
  define(library, {"fake_quantize_v2", "fake_quantize_v2.no_grad"}, cast + ") -> Tensor");
  define(library, {"fake_quantize_into_v2"}, cast + ", Tensor(a!) out) -> ()");
  define(library, {"hadamard", "hadamard.no_grad"}, "(Tensor x, int size) -> Tensor");
}

QK_IMPLEMENT_OPERATORS(bind)

}  // namespace qk::ops
