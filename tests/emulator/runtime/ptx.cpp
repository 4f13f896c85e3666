// Tensor cores, ldmatrix and cp.async, each as unforgiving as the hardware is allowed to be.
#include "cuda/common/ptx.cuh"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cuda/common/launch.cuh"
#include "formats/dtype.h"
#include "fragments.h"
#include "runtime/machine.h"

// Arithmetic on the emulator's own arrays is most of its time, and not what the sanitizers are here to check.
#define QK_UNCHECKED \
  __attribute__((no_sanitize("address", "undefined", "float-cast-overflow"), optimize("O3")))

namespace qk::emulator {
namespace {

struct Fragments {
  uint32_t a[4], b[2], c[4];
  MmaType type;
};
using Sums = std::array<uint32_t, 4>;

struct ByteValues {
  float of[3][256];

  ByteValues() {
    for (int code = 0; code < 256; ++code) {
      of[static_cast<int>(MmaType::int8)][code] = decode_element(code, kInt8);
      of[static_cast<int>(MmaType::e4m3)][code] = decode_element(code, kE4m3);
      of[static_cast<int>(MmaType::e5m2)][code] = decode_element(code, kE5m2);
    }
  }
} const byte_values;

QK_UNCHECKED float element(MmaType type, const uint32_t* words, int i) {
  if (type != MmaType::bfloat)
    return byte_values.of[static_cast<int>(type)][words[i / 4] >> i % 4 * 8 & 0xFF];
  const uint32_t bits = words[i / 2] >> i % 2 * 16 << 16;
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}

// FP8 tensor cores align the products and the running sum to the largest, and cut them 13 bits below it.
QK_UNCHECKED float short_sum(float c, const float* a, const float* b) {
  float largest = __builtin_fabsf(c), plain = c;
  for (int k = 0; k < 32; ++k) {
    const float size = __builtin_fabsf(a[k] * b[k]);
    largest = size > largest ? size : largest;
    plain += a[k] * b[k];
  }
  if (largest == 0 || !__builtin_isfinite(plain)) return plain;
  const float units = ldexpf(1.0f, 13 - ilogbf(largest));
  int32_t sum = static_cast<int32_t>(c * units);
  for (int k = 0; k < 32; ++k) sum += static_cast<int32_t>(a[k] * b[k] * units);
  return static_cast<float>(sum) / units;
}

QK_UNCHECKED void multiply(const Fragments* in, Sums* out) {
  const MmaType type = in[0].type;
  const int bytes = type == MmaType::bfloat ? 2 : 1, depth = 32 / bytes;
  // Looked up once, since calls out of an unchecked function are not inlined.
  static const struct Positions {
    Position a[2][kLanes][16], b[2][kLanes][8], c[kLanes][4];
    Positions() {
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < 32; ++i) a[i / 16][lane][i % 16] = position_in_a(i / 16 + 1, lane, i % 16);
        for (int i = 0; i < 16; ++i) b[i / 8][lane][i % 8] = position_in_b(i / 8 + 1, lane, i % 8);
        for (int i = 0; i < 4; ++i) c[lane][i] = position_in_c(lane, i);
      }
    }
  } positions;
  float a[16][32], b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < depth / 2; ++i) {
      const Position at = positions.a[bytes - 1][lane][i];
      a[at.row][at.col] = element(type, in[lane].a, i);
    }
    for (int i = 0; i < depth / 4; ++i) {
      const Position at = positions.b[bytes - 1][lane][i];
      b[at.row][at.col] = element(type, in[lane].b, i);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t sums[4];
    for (int i = 0; i < 4; ++i) {
      const float *row = a[positions.c[lane][i].row], *col = b[positions.c[lane][i].col];
      float c;
      __builtin_memcpy(&c, &in[lane].c[i], 4);
      if (type == MmaType::e4m3 || type == MmaType::e5m2) {
        c = short_sum(c, row, col);
        __builtin_memcpy(&sums[i], &c, 4);
        continue;
      }
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += double{row[k]} * col[k];
      if (type == MmaType::int8) {
        sums[i] = in[lane].c[i] + static_cast<int32_t>(sum);
      } else {
        c = static_cast<float>(c + sum);
        __builtin_memcpy(&sums[i], &c, 4);
      }
    }
    __builtin_memcpy(&out[lane], sums, sizeof(sums));
  }
}

// A product of two bf16 is exact in fp64. The sum is exact too, unless a term is far too small to matter.
QK_UNCHECKED uint32_t fma_bfloat(uint32_t a, uint32_t b, uint32_t c) {
  const double sum = double{element(MmaType::bfloat, &a, 0)} * element(MmaType::bfloat, &b, 0) +
                     element(MmaType::bfloat, &c, 0);
  if (sum != sum) return 0x7FFF;
  // Rounding to odd in fp32 first makes the second rounding the only one that shows.
  const float near = static_cast<float>(sum);
  uint32_t bits;
  __builtin_memcpy(&bits, &near, 4);
  if (near != sum) bits = (bits - (__builtin_fabs(near) > __builtin_fabs(sum))) | 1;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  size_t group;
};

struct CopyQueue {
  int64_t block = -1;
  size_t committed = 0;
  std::vector<Copy> copies;
};

CopyQueue& copy_queue() {
  static CopyQueue queues[1024];
  CopyQueue& queue = queues[thread()];
  if (queue.block != block_serial()) queue = {block_serial(), 0, {}};
  return queue;
}

}  // namespace

void mma(MmaType type, void* c, const uint32_t* a, const uint32_t* b) {
  if ((type == MmaType::e4m3 || type == MmaType::e5m2) && arch() < 89) fault("FP8 mma needs sm_89");
  Fragments in{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}, {}, type};
  memcpy(in.c, c, sizeof(in.c));
  const Sums sums = warp_collective<Sums>("mma", in, multiply);
  memcpy(c, sums.data(), sizeof(sums));
}

// A copy lands as late as it may: here.
void wait_copies(size_t pending) {
  CopyQueue& queue = copy_queue();
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group + pending < queue.committed; ++copy) {
    copy->from != nullptr ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace qk::emulator

namespace qk::cuda::ptx {

using namespace emulator;

// As on sm_90, the block's memory does not start at address 0.
constexpr uint32_t kSharedBase = 1024;

uint32_t shared_address(const void* shared) {
  check_shared(shared, 0, 1);
  return kSharedBase + static_cast<uint32_t>(static_cast<const uint8_t*>(shared) - shared_memory<uint8_t>());
}

uint32_t load_shared(uint32_t address) {
  const uint8_t* shared = shared_memory<uint8_t>() + (address - kSharedBase);
  check_shared(shared, 4, 4);
  return *reinterpret_cast<const uint32_t*>(shared);
}

// It might also have landed at once, so what was there is gone from now on.
void copy_async(void* shared, const void* global, bool valid) {
  check_shared(shared, 16, 16);
  check_global(global, 16);
  poison(shared, 16);
  CopyQueue& queue = copy_queue();
  queue.copies.push_back({shared, valid ? global : nullptr, queue.committed});
}

void commit_copies() { ++copy_queue().committed; }

void load_matrices(uint32_t (&out)[4], const void* shared) {
  check_shared(shared, 16, 16);
  const auto gather = [](const void* const* rows, Sums* words) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const Position at = position_in_matrices(lane, i);
        words[lane][i] = static_cast<const uint32_t*>(rows[at.row])[at.col];
      }
    }
  };
  const Sums words = warp_collective<Sums>("ldmatrix", shared, gather);
  std::copy(words.begin(), words.end(), out);
}

QK_UNCHECKED uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t c) {
  for (int shift = 0; shift < 32; shift += 8) c += (a >> shift & 0xFF) * (b >> shift & 0xFF);
  return c;
}

QK_UNCHECKED uint32_t fma_bfloat2(uint32_t a, uint32_t b, uint32_t c) {
  return fma_bfloat(a, b, c) | fma_bfloat(a >> 16, b >> 16, c >> 16) << 16;
}

}  // namespace qk::cuda::ptx
