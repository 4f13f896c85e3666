// The ModelOpt and TensorRT-LLM problems, for test_compat.py.
#include "compat/modelopt/cuda.h"
#include "compat/trtllm/cuda.h"
#include "request.h"

namespace qk::emulator {
namespace {

const Problem fake_cast("fake_cast", [](Request& r) {
  const bool in_place = !r.has("out");
  void* out = r.output(in_place ? "x" : "out");
  modelopt::FakeCast p{in_place ? Dense{out, r.dtype("x")} : r.dense("x"),
                       out,
                       r.integer("count"),
                       r.input<float>("amax"),
                       r.integer("amax_count"),
                       r.integer("run"),
                       !r.has("high")};
  if (p.is_e4m3) {
    p.tiny_amax = 0x1p-24f;
  } else {
    p.low = r.real("low");
    p.high = r.real("high");
    p.is_unsigned = r.integer("unsigned");
  }
  r.solve(p);
});

modelopt::Nibbles nibbles(Request& r) {
  return {r.text("kind") == "NF4", r.integer("count"), r.integer("block"), r.input<float>("scales")};
}

const Problem pack("pack", [](Request& r) {
  r.solve(modelopt::Pack{nibbles(r), r.dense("x"), r.output<uint8_t>("data")});
});

const Problem unpack("unpack", [](Request& r) {
  r.solve(modelopt::Unpack{nibbles(r), r.input<uint8_t>("data"), r.output("out"), r.dtype("out")});
});

const Problem block_cast("block_cast", [](Request& r) {
  const bool e8m0 = r.integer("scale_type") == modelopt::kE8m0Type;
  r.solve(modelopt::BlockCast{r.dense("x"), r.output("out"), r.integer("rows"), r.integer("cols"),
                              static_cast<int32_t>(r.integer("block")), modelopt::kTypes[r.integer("type")],
                              e8m0, modelopt::kTypes[e8m0 ? 0 : r.integer("scale_type")],
                              e8m0 ? nullptr : r.input<float>("global_amax"), r.integer("per_row") != 0});
});

const Problem tensor_cast("tensor_cast", [](Request& r) {
  r.solve(trtllm::TensorCast{r.dense("x"), r.integer("count"), r.input<float>("scale"),
                             r.output<int8_t>("codes")});
});

const Problem row_cast("row_cast", [](Request& r) {
  const std::string& function = r.text("function");
  const auto kind = function == "layer_norm" ? RowFunction::Kind::layer_norm : RowFunction::Kind::rms_norm;
  r.solve(trtllm::RowCast{r.dense("x"),
                          r.integer("rows"),
                          r.integer("cols"),
                          function != "per_token",
                          {kind, r.dense("weight"), r.dense("bias"), 1e-5f},
                          r.input<float>("clamp_val"),
                          r.input<float>("scale"),
                          r.output<int8_t>("codes"),
                          r.output<float>("scales"),
                          r.output<float>("sums")});
});

}  // namespace
}  // namespace qk::emulator
