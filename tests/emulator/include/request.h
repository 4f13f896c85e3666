// One call from Python: named numbers, words and tensors, which a problem's file turns into its struct.
#pragma once

#include <cstdio>
#include <map>
#include <string>

#include "cpu/runtime/backend.h"
#include "cuda/backend.h"

namespace qk::emulator {

// The same requests drive the CPU backend, under the sanitizers or qemu: see problems/cpu.cpp.
#ifdef QK_REQUESTS_ON_CPU
using Device = cpu::Device;
#else
using Device = cuda::Device;
#endif

class Request;

// What the machine under a request provides.
Device use_device(const Request& request);
int take_launch_count();  // Since the last call.
[[noreturn]] void fault(const std::string& message);

// Fills memory with words that are NaN in every float type, and huge as integers.
void poison(void* data, size_t bytes);

class Request {
 public:
  // False at the end of the input.
  bool read(FILE* in);
  void answer(FILE* out);
  ~Request();

  // An argument that was None is absent, and its pointer is null.
  bool has(const std::string& name) const;
  const std::string& text(const std::string& name) const;
  int64_t integer(const std::string& name) const;
  float real(const std::string& name) const;
  DType dtype(const std::string& name) const;  // Of a tensor.
  Activation activation(const std::string& name) const;

  // Only outputs go back to Python. Changing an input is a fault.
  template <class T = void>
  const T* input(const std::string& name) {
    return static_cast<const T*>(pointer(name, false));
  }
  template <class T = void>
  T* output(const std::string& name) {
    return static_cast<T*>(pointer(name, true));
  }

  Dense dense(const std::string& name);
  Layout layout(const std::string& name) const;  // From `name`.format, .rows and .cols.
  Quantized quantized(const std::string& name);  // From a QTensor; of a batch, its first matrix.

  Device& device() { return device_; }
  void* scratch(int64_t bytes);  // Poisoned, and exactly this long.

  // What csrc/ops does with a problem.
  template <class Problem>
  void solve(const Problem& problem) {
    run(problem, device_, scratch(scratch_bytes(problem, device_)));
  }

  // An entry of the dict that Python gets back.
  void reply(const std::string& name, const std::string& value);
  void reply(const std::string& name, int64_t value);

 private:
  struct Buffer {
    char* allocation;
    size_t offset, bytes;
    size_t hash;
    bool is_output;
    bool is_tail;  // Of a huge array that starts at `allocation`, and whose pages are mostly never touched.
  };

  Buffer& allocate(const std::string& name, size_t bytes, size_t offset);
  void* pointer(const std::string& name, bool is_output);

  std::map<std::string, std::string> texts_, replies_;
  std::map<std::string, Buffer> buffers_;
  Device device_{};
};

// `const Problem name("name", handler);` at namespace scope makes a handler callable from Python.
struct Problem {
  Problem(const char* name, void (*handler)(Request&));
};

}  // namespace qk::emulator
