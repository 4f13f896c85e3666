// What takes the place of CUTLASS's kernels in the emulator: see stand_in.cu.
#pragma once

#include <string>

namespace qk::emulator {

// "wrong" spoils one result, "unwritten" leaves out the last row, "refused" fails to launch, and "" is right.
void plant_in_stand_in(const std::string& fault);

}  // namespace qk::emulator
