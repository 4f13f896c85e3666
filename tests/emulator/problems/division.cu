// The two shortcuts that replace division in the cast kernels, beside the division that they replace.
#include "cuda/cast/scales.cuh"
#include "cuda/common/divider.h"
#include "request.h"

namespace qk::cuda {
namespace {

const emulator::Problem integer_problem("divide_integers", [](emulator::Request& r) {
  const int64_t *dividends = r.input<int64_t>("dividends"), *divisors = r.input<int64_t>("divisors");
  int64_t* out = r.output<int64_t>("out");
  for (int64_t i = r.integer("count") - 1; i >= 0; --i) out[i] = Divider(divisors[i]).quotient(dividends[i]);
});

// Before its last rounding, Scale::divide is within 2^-22 ulp of the quotient. So it can go wrong only if the
// quotient X / S of two 24-bit mantissas is that near a tie M / 2^k, with M odd and of 25 bits and k 24
// or 25. Then |M S - X 2^k| <= 8, and solving for M finds every such pair.
const emulator::Problem float_problem("divide_floats", [](emulator::Request& r) {
  constexpr int64_t kOne = 1 << 23;
  int64_t tried = 0, wrong = 0, wrong_by_reciprocal = 0;
  for (int64_t s = kOne; s < 2 * kOne; ++s) {
    const int zeros = __builtin_ctzll(s);
    const uint32_t odd = s >> zeros;
    uint32_t inverse = odd;  // Modulo 2^32; each step doubles its correct bits.
    for (int i = 0; i < 4; ++i) inverse *= 2 - odd * inverse;
    const Scale scale(static_cast<float>(s));
    const int64_t period = 2 * kOne >> zeros;
    for (int32_t d = 1; d << zeros <= 8; d += 2) {
      for (const int32_t miss : {d, -d}) {
        for (int64_t m = 2 * kOne + (inverse * miss & (period - 1)); m < 4 * kOne; m += period) {
          const int64_t x = (m * s - miss * (1 << zeros)) >> 24;
          const float value = static_cast<float>(x), quotient = value / scale.multiplier;
          if (static_cast<int64_t>(value) != x) continue;
          ++tried;
          wrong += scale.divide(value) != quotient;
          wrong_by_reciprocal += value * scale.reciprocal != quotient;
        }
      }
    }
  }
  r.reply("tried", tried);
  r.reply("wrong", wrong);
  r.reply("wrong_by_reciprocal", wrong_by_reciprocal);
});

}  // namespace
}  // namespace qk::cuda
