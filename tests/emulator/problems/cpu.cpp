// Runs requests on the CPU backend. QKERNELS_CPU_ISA chooses the instruction set.
#include <cstdlib>

#include "problems/parse.h"
#include "problems/rounding.h"

namespace qk::emulator {

// The workers run in turn, last first, so that one which relies on another's having run goes wrong.
Device use_device(const Request& request) {
  const auto in_turn = [](int64_t count, Device::Work work, void* context) {
    while (count-- > 0) work(count, count + 1, context);
  };
  return {request.integer("gpu.multiprocessors"), in_turn, cpu::active_isa()};
}

int take_launch_count() { return 0; }

void fault(const std::string& message) {
  fprintf(stderr, "%s\n", message.c_str());
  std::_Exit(1);
}

namespace {

const Problem isa("isa", [](Request& r) { r.reply("isa", cpu::isa()); });
const Problem cast("cast", [](Request& r) { r.solve(cast_of(r)); });
const Problem fused("fused", [](Request& r) { r.solve(fused_of(r)); });
const Problem dequantize("dequantize", [](Request& r) { r.solve(dequantize_of(r)); });
const Problem hadamard("hadamard", [](Request& r) { r.solve(hadamard_of(r)); });
const Problem embedding("embedding", [](Request& r) { r.solve(embedding_of(r)); });
const Problem grouped("grouped", [](Request& r) { r.solve(grouped_of(r)); });
const Problem product("product", [](Request& r) { r.solve(product_of(r)); });
const Problem search("search", [](Request& r) {
  r.solve(ScaleSearch{r.dense("w"), r.layout("q"), r.input<float>("importance"), r.real("global_scale"),
                      r.output<int32_t>("stored"), r.output<float>("multiplier"),
                      r.output<int8_t>("zero_point")});
});
const Problem columns("columns", [](Request& r) {
  const Layout layout = r.layout("q");
  r.solve(ColumnRounding{layout.element, layout.rows, layout.cols, r.input<float>("target"),
                         r.input<float>("base"), r.input<float>("multiplier"), r.input<float>("zero_point"),
                         r.input<float>("coupling"), r.output<float>("out")});
});

}  // namespace
}  // namespace qk::emulator
