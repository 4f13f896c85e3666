// What takes the place of the libraries' kernels in the emulator: see stand_in.cu and stand_in_cublas.cu.
#pragma once

#include <cstdint>
#include <string>

namespace qk::emulator {

// "wrong" spoils one result, "unwritten" leaves out the last row, "refused" fails to launch, and "" is right.
inline std::string planted;

// For Device::find.
void* find_cublas_stand_in(const char* name);

__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) inline double dot(const double* a,
                                                                                       const double* b,
                                                                                       int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace qk::emulator
