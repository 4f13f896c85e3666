// Sharing work and scratch memory among threads.
#pragma once

#include "cpu/runtime/backend.h"
#include "cpu/simd/vector.h"

namespace qk::cpu {
namespace {

// One buffer for each worker.
template <class T>
struct PerWorker {
  uintptr_t base = 0;
  int64_t bytes = 0;

  T* operator[](int64_t worker) const { return reinterpret_cast<T*>(base + worker * bytes); }
};

// Hands out uninitialised pieces of a kernel's scratch. Each is rounded up to whole cache lines, and so to
// whole vectors.
class Arena {
 public:
  explicit Arena(void* scratch) : base_(reinterpret_cast<uintptr_t>(scratch)) {}

  template <class T>
  PerWorker<T> take(int64_t workers, int64_t count) {
    const int64_t gap = workers > 1 ? kGap : 0, bytes = round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    const PerWorker<T> piece{base_ + used_ + gap, gap + bytes};
    used_ += workers * piece.bytes;
#ifdef __SANITIZE_ADDRESS__
    // Otherwise overrunning a piece would land in the next, unseen.
    for (int64_t i = 0; i < workers && base_ != 0; ++i) {
      ASAN_POISON_MEMORY_REGION(offset(piece[i], -gap), gap);
      ASAN_POISON_MEMORY_REGION(offset(piece[i], bytes), 64);
    }
    used_ += 64;
#endif
    return piece;
  }

  template <class T>
  T* take(int64_t count) {
    return take<T>(1, count)[0];
  }

#ifdef __SANITIZE_ADDRESS__
  ~Arena() { ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<void*>(base_), base_ != 0 ? used_ : 0); }
#endif

  int64_t used() const { return used_; }

 private:
  // Never touched, before each worker's buffer. Another core's prefetcher runs on past the end of what it
  // reads, and would keep taking this one's lines. A Zen 3 needs more than a page.
  static constexpr int64_t kGap = 16 << 10;

  uintptr_t base_;
  int64_t used_ = 0;
};

// Keeps subnormals while it lives. torch.set_flush_denormal, or any library built with fast-math, turns them
// off for a thread, and the bits would change.
class StandardFloats {
 public:
  StandardFloats() {
    if (saved_ & kFlush) write(saved_ & ~kFlush);
  }
  ~StandardFloats() {
    if (saved_ & kFlush) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_ = read();
};

// Waking a thread costs about as much as casting this many elements.
constexpr int64_t kElementsPerWorker = 1 << 14;
constexpr int64_t kMostWorkers = 256;

QK_INLINE int64_t workers_for(const Device& device, int64_t elements, int64_t tasks) {
  return std::max<int64_t>(1, std::min({device.threads, kMostWorkers, elements / kElementsPerWorker, tasks}));
}

// One worker's part of the tasks. It works from the front, and others help from the back.
struct alignas(64) Portion {
  std::atomic<int64_t> left, back;

  // How many tasks the caller now has: about half of those left, in whole grains if it can be.
  int64_t claim(int64_t grain) {
    for (int64_t count = left.load(std::memory_order_relaxed); count > 0;) {
      const int64_t taken = count < 2 * grain ? count : count / (2 * grain) * grain;
      if (left.compare_exchange_weak(count, count - taken, std::memory_order_relaxed)) return taken;
    }
    return 0;
  }
};

// Covers [0, count) with calls to `body(worker, begin, end)`, of `grain` tasks or more where a portion has
// that many. Which worker gets which tasks varies from run to run, so no result may depend on it.
//
// Cores seldom run at one speed: some share a physical core, and some are of a slower kind. Each worker
// starts on an equal portion, which may still be in its cache from the last call, and then helps its
// neighbours.
template <class Body>
void parallel_for(const Device& device, int64_t workers, int64_t count, int64_t grain, const Body& body) {
  if (workers == 1) return body(0, 0, count);
  struct Context {
    const Body& body;
    int64_t workers, count, grain;
    Portion* portions;

    static void work(int64_t first, int64_t end, void* self) {
      constexpr int64_t kNeighbours = 3;  // Each one asked costs a cache miss.
      const Context c = *static_cast<const Context*>(self);
      const StandardFloats standard;
      for (int64_t worker = first; worker < end; ++worker) {
        int64_t front = c.count * worker / c.workers;
        for (int64_t i = 0; i <= std::min(kNeighbours, c.workers - 1); ++i) {
          Portion& portion = c.portions[(worker + i) % c.workers];
          while (const int64_t taken = portion.claim(c.grain)) {
            const int64_t stop = i == 0 ? front += taken : portion.back.fetch_sub(taken);
            c.body(worker, stop - taken, stop);
          }
        }
      }
    }
  };
  Portion portions[kMostWorkers];
  for (int64_t i = 0; i < workers; ++i) {
    const int64_t begin = count * i / workers, end = count * (i + 1) / workers;
    portions[i].left.store(end - begin, std::memory_order_relaxed);
    portions[i].back.store(end, std::memory_order_relaxed);
  }
  Context context{body, workers, count, grain, portions};
  device.parallel(workers, Context::work, &context);
}

// The grain for tasks of this many elements each.
QK_INLINE int64_t grain_for(int64_t elements) {
  return ceil_div(kElementsPerWorker, std::max<int64_t>(1, elements));
}

}  // namespace
}  // namespace qk::cpu
