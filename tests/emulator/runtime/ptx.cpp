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

struct Values {
  float of_byte[3][256], of_half[65536];

  Values() {
    for (int code = 0; code < 256; ++code) {
      of_byte[static_cast<int>(MmaType::int8)][code] = decode_element(code, kInt8);
      of_byte[static_cast<int>(MmaType::e4m3)][code] = decode_element(code, kE4m3);
      of_byte[static_cast<int>(MmaType::e5m2)][code] = decode_element(code, kE5m2);
    }
    for (int code = 0; code < 65536; ++code) of_half[code] = decode_half<float>(code);
  }
} const values;

QK_UNCHECKED float element(MmaType type, const uint32_t* words, int i) {
  if (type == MmaType::half) return values.of_half[words[i / 2] >> i % 2 * 16 & 0xFFFF];
  if (type != MmaType::bfloat)
    return values.of_byte[static_cast<int>(type)][words[i / 4] >> i % 4 * 8 & 0xFF];
  const uint32_t bits = words[i / 2] >> i % 2 * 16 << 16;
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}

// How FP8 tensor cores add, by the model in Microsoft's MMA-Sim. They take `terms` products at a time with
// the running sum, and align them to the largest exponent. A product's is the sum of its factors', where a
// subnormal has that of the least normal. Each is cut `bits` bits below that, and the total to `kept`.
struct ShortSums {
  int terms, bits, kept;
};

// That for sm_90 is wgmma's. Its mma keeps more, but this lets the tests hold the error bound to both rules.
ShortSums short_sums_of(int arch) {
  return arch == 89 ? ShortSums{16, 13, 13} : arch == 90 ? ShortSums{32, 13, 13} : ShortSums{32, 25, 23};
}

QK_UNCHECKED int exponent_of(float value, int least) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, 4);
  const int exponent = static_cast<int>(bits >> 23 & 0xFF) - 127;
  return exponent > least ? exponent : least;
}

QK_UNCHECKED float short_sum(float c, const float* a, const float* b, const ShortSums& rule, int least) {
  float plain = c;
  int top = exponent_of(c, -126);
  for (int k = 0; k < rule.terms; ++k) {
    const int exponent = exponent_of(a[k], least) + exponent_of(b[k], least);
    top = a[k] * b[k] != 0 && exponent > top ? exponent : top;
    plain += a[k] * b[k];
  }
  if (!__builtin_isfinite(plain)) return plain;
  const double units = __builtin_ldexp(1.0, rule.bits - top);
  int64_t sum = static_cast<int64_t>(c * units);
  for (int k = 0; k < rule.terms; ++k) sum += static_cast<int64_t>(a[k] * b[k] * units);
  const int excess = sum == 0 ? 0 : 63 - __builtin_clzll(sum < 0 ? -sum : sum) - rule.kept;
  if (excess > 0) sum -= sum % (int64_t{1} << excess);
  return static_cast<float>(static_cast<double>(sum) / units);
}

QK_UNCHECKED void multiply(const Fragments* in, Sums* out) {
  const MmaType type = in[0].type;
  const int bytes = type == MmaType::bfloat || type == MmaType::half ? 2 : 1, depth = 32 / bytes;
  const ShortSums rule = short_sums_of(arch());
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
        const int least = (type == MmaType::e4m3 ? kE4m3 : kE5m2).min_exponent;
        for (int k = 0; k < depth; k += rule.terms) c = short_sum(c, row + k, col + k, rule, least);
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

// A product of two 16-bit floats is exact in fp64. The sum is exact too, unless a term is far too small to
// matter. It is rounded to odd in fp32, which makes the rounding to 16 bits the only one that shows.
QK_UNCHECKED uint32_t fma_to_odd(MmaType type, uint32_t a, uint32_t b, uint32_t c) {
  const double sum = double{element(type, &a, 0)} * element(type, &b, 0) + element(type, &c, 0);
  if (sum != sum) return kNanBits;
  const float near = static_cast<float>(sum);
  uint32_t bits;
  __builtin_memcpy(&bits, &near, 4);
  return near == sum ? bits : (bits - (__builtin_fabs(near) > __builtin_fabs(sum))) | 1;
}

QK_UNCHECKED uint32_t fma_bfloat(uint32_t a, uint32_t b, uint32_t c) {
  const uint32_t bits = fma_to_odd(MmaType::bfloat, a, b, c);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

uint32_t fma_half(uint32_t a, uint32_t b, uint32_t c) {
  return encode_half(bit_cast<float>(fma_to_odd(MmaType::half, a, b, c)));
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

uint8_t* at_address(uint32_t address, size_t bytes, size_t alignment) {
  uint8_t* shared = shared_memory<uint8_t>() + (address - kSharedBase);
  check_shared(shared, bytes, alignment);
  return shared;
}

uint32_t load_shared(uint32_t address) { return shared_at<uint32_t>(address); }

void copy_async(uint32_t shared, const void* global, bool valid) {
  copy_async(&shared_at<uint4>(shared), global, valid);
}

void load_matrices(uint32_t (&out)[4], uint32_t shared) { load_matrices(out, &shared_at<uint4>(shared)); }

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

uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  return fma_half(a, b, c) | fma_half(a >> 16, b >> 16, c >> 16) << 16;
}

QK_UNCHECKED uint32_t fma_bfloat2(uint32_t a, uint32_t b, uint32_t c) {
  return fma_bfloat(a, b, c) | fma_bfloat(a >> 16, b >> 16, c >> 16) << 16;
}

}  // namespace qk::cuda::ptx
