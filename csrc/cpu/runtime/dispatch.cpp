// Chooses the instruction set, and what else depends on the processor.
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/runtime/backend.h"

namespace qk::cpu {

namespace {

struct Entry {
  const char* name;
  Isa isa;
  bool is_supported;
};

// A cap allows its own row and those above it.
std::vector<Entry> detect() {
  std::vector<Entry> isas{{"scalar", Isa::scalar, true},
                          {"neon", Isa::neon, false},
                          {"avx2", Isa::avx2, false},
                          {"avx512", Isa::avx512, false}};
#if defined(__x86_64__)
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);  // Older compilers' builtin does not know F16C.
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
        (c & bit_F16C)))
    return isas;
  isas[2].is_supported = true;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    isas[3].is_supported = true;
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas[1].is_supported = true;
#elif defined(__aarch64__) && defined(__APPLE__)
  isas[1].is_supported = true;  // Every Apple silicon Mac has the dot product.
#endif
  return isas;
}

const std::vector<Entry>& isas() {
  static const std::vector<Entry> detected = detect();
  return detected;
}

const Entry* best_allowed() {
  const char* setting = std::getenv("QKERNELS_CPU_ISA");
  const std::string cap = setting && *setting ? setting : isas().back().name;
  const Entry* best = nullptr;
  for (const Entry& isa : isas()) {
    if (isa.is_supported) best = &isa;
    if (cap == isa.name) return best;
  }
  throw std::invalid_argument("QKERNELS_CPU_ISA is '" + cap + "'; it must be scalar, neon, avx2 or avx512");
}

std::atomic<const Entry*> chosen{nullptr};

const Entry& active() {
  if (!chosen) chosen = best_allowed();
  return *chosen;
}

}  // namespace

Isa active_isa() { return active().isa; }

const char* isa() { return active().name; }

std::string supported_isas() {
  std::string names;
  for (const Entry& isa : isas()) {
    if (isa.is_supported) names += (names.empty() ? "" : ",") + std::string(isa.name);
  }
  return names;
}

void set_isa(const std::string& name) {
  for (const Entry& isa : isas()) {
    if (isa.is_supported && name == isa.name) return void(chosen = &isa);
  }
  throw std::invalid_argument("this processor cannot run '" + name + "'; it has " + supported_isas());
}

bool has_bfloat_dot() {
#if defined(__x86_64__)
  // AMD's does twice the work of an fp32 multiply-add in the same time. Intel's is not known to gain.
  static const bool has_it = [] {
    unsigned features = 0, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &b, &c, &d) && (features >> 5 & 1);
  }();
  return has_it;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBfloat = 1 << 14;  // HWCAP2_BF16, which older headers lack.
  static const bool has_it = getauxval(AT_HWCAP2) & kBfloat;
  return has_it;
#else
  return false;
#endif
}

bool prefers_one_stream([[maybe_unused]] bool with_scales) {
#if defined(__x86_64__)
  // One stream is up to a fifth quicker on a Zen 5, and a fifth slower on a Zen 4. With scales, it is
  // a fifth quicker there too.
  static const bool is_zen5 = [] {
    unsigned signature = 0, b, c, d;
    __get_cpuid(1, &signature, &b, &c, &d);  // Older compilers' builtin does not know this family.
    const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    return __builtin_cpu_is("amd") && family == 0x1A;
  }();
  return is_zen5 || (with_scales && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f"));
#else
  return false;
#endif
}

bool should_bypass_cache([[maybe_unused]] int64_t bytes, [[maybe_unused]] int64_t threads) {
#if defined(__x86_64__)
  // The non-temporal prefetch gains a fifth on a Zen 2, where it still fills L2. It loses as much on a Zen 4,
  // and Intel's does not fill L2.
  static const int64_t cache_bytes = []() -> int64_t {
    unsigned kind, sizes, sets, flags;
    if (!__builtin_cpu_is("amd") || __builtin_cpu_supports("avx512f")) return 0;
    if (!__get_cpuid_count(0x8000001D, 3, &kind, &sizes, &sets, &flags)) return 0;
    return (kind & 0x1F) == 0 ? 0 : int64_t{(sizes >> 22) + 1} * ((sizes & 0xFFF) + 1) * (sets + 1);
  }();
  constexpr int64_t kCoresPerCache = 4;  // At least.
  return cache_bytes > 0 && bytes / ceil_div(threads, kCoresPerCache) >= cache_bytes * 3 / 4;
#else
  return false;
#endif
}

}  // namespace qk::cpu
