// The emulated GPU, as the rest of the emulator controls it.
#pragma once

#include <cuda_runtime.h>

#include "request.h"

namespace qk::emulator {

struct Gpu {
  int capability;
  int arch;  // 0: the build has no code for this card.
  int multiprocessors;
  int serial;  // Tells apart cards of one kind.
};

// `seed` fixes the order in which blocks, warps and lanes take their turns. Unless `last_blocks` is 0, only
// that many run, from the end of each grid.
void set_schedule(uint32_t seed, int64_t last_blocks);

// Whether the launchers may now copy to and from the host, and wait: only while a kernel is being checked.
void allow_waiting(bool allowed);

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

}  // namespace qk::emulator
