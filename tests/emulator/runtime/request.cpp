// The emulator's process: reads requests from tests/emulator/program.py, runs them and answers.
//
// Both directions are a list of entries and then the line "end". An entry is the line "kind name size offset"
// and then `size` bytes; its kind is "text" or "buffer". A buffer's offset is its misalignment, or from 64
// up, how many zero bytes come before those that were sent.
#include "request.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace qk::emulator {
namespace {

// Buffers start this far into an allocation, plus their offset: aligned to the 64 bytes that every problem
// is promised of scratch, and to no more.
constexpr size_t kLead = 64;

std::map<std::string, void (*)(Request&)>& handlers() {
  static std::map<std::string, void (*)(Request&)> all;
  return all;
}

template <class Enum>
Enum parse(const std::string& word, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), word);
  if (found == names.end()) fault("unknown name " + word);
  return static_cast<Enum>(found - names.begin());
}

template <class Row, size_t kRows>
const Row& row_named(const Row (&table)[kRows], const std::string& word) {
  for (const Row& row : table) {
    if (word == row.name) return row;
  }
  fault("unknown name " + word);
}

size_t hash_of(const char* data, size_t bytes) { return std::hash<std::string_view>()({data, bytes}); }

void write_entry(FILE* out, const char* kind, const std::string& name, const char* data, size_t bytes) {
  fprintf(out, "%s %s %zu 0\n", kind, name.c_str(), bytes);
  fwrite(data, 1, bytes, out);
}

}  // namespace

void poison(void* data, size_t bytes) {
  auto* target = static_cast<unsigned char*>(data);
  memcpy(target, "\xFF\x7F", std::min<size_t>(bytes, 2));
  for (size_t done = 2; done < bytes; done *= 2) memcpy(target + done, target, std::min(done, bytes - done));
}

Problem::Problem(const char* name, void (*handler)(Request&)) { handlers()[name] = handler; }

Request::Buffer& Request::allocate(const std::string& name, size_t bytes, size_t offset) {
  void* allocation;
  if (offset >= kLead) {
    allocation = mmap(nullptr, offset + bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (allocation == MAP_FAILED) fault("out of address space");
    return buffers_[name] = {static_cast<char*>(allocation), offset, bytes, 0, false, true};
  }
  if (posix_memalign(&allocation, 2 * kLead, kLead + offset + bytes) != 0) fault("out of memory");
  ASAN_POISON_MEMORY_REGION(allocation, kLead + offset);
  return buffers_[name] = {static_cast<char*>(allocation), kLead + offset, bytes, 0, false, false};
}

Request::~Request() {
  for (const auto& [name, buffer] : buffers_) {
    buffer.is_tail ? static_cast<void>(munmap(buffer.allocation, buffer.offset + buffer.bytes))
                   : free(buffer.allocation);
  }
}

bool Request::read(FILE* in) {
  char line[256], kind[16], name[128];
  size_t bytes, offset;
  while (fgets(line, sizeof(line), in) &&
         sscanf(line, "%15s %127s %zu %zu", kind, name, &bytes, &offset) == 4) {
    const bool is_text = strcmp(kind, "text") == 0;
    Buffer* buffer = is_text ? nullptr : &allocate(name, bytes, offset);
    char* data = is_text ? texts_[name].assign(bytes, ' ').data() : buffer->allocation + buffer->offset;
    if (fread(data, 1, bytes, in) != bytes) return false;
    if (buffer != nullptr) buffer->hash = hash_of(data, bytes);
  }
  if (feof(in)) return false;
  device_ = use_device(*this);
  return true;
}

void Request::answer(FILE* out) {
  for (const auto& [name, value] : replies_) write_entry(out, "text", name, value.data(), value.size());
  for (const auto& [name, buffer] : buffers_) {
    const char* data = buffer.allocation + buffer.offset;
    if (buffer.is_output) {
      write_entry(out, "buffer", name, data, buffer.bytes);
    } else if (name != "scratch" && hash_of(data, buffer.bytes) != buffer.hash) {
      fault("the input " + name + " was written to");
    }
  }
  fputs("end\n", out);
  fflush(out);
}

bool Request::has(const std::string& name) const { return texts_.count(name) + buffers_.count(name) != 0; }

const std::string& Request::text(const std::string& name) const {
  if (texts_.count(name) == 0) fault("the request lacks " + name);
  return texts_.at(name);
}

int64_t Request::integer(const std::string& name) const { return std::stoll(text(name)); }

float Request::real(const std::string& name) const { return static_cast<float>(std::stod(text(name))); }

DType Request::dtype(const std::string& name) const {
  return parse<DType>(text(name + ".dtype"), {"float32", "float16", "bfloat16", "int32"});
}

Activation Request::activation(const std::string& name) const {
  return has(name) ? parse<Activation>(text(name), {"none", "relu", "gelu", "silu"}) : Activation::none;
}

void* Request::pointer(const std::string& name, bool is_output) {
  if (!has(name)) return nullptr;
  Buffer& buffer = buffers_.at(name);
  buffer.is_output |= is_output;
  return buffer.allocation + (buffer.is_tail ? 0 : buffer.offset);
}

Dense Request::dense(const std::string& name) {
  return has(name) ? Dense{input(name), dtype(name)} : Dense{};
}

Layout Request::layout(const std::string& name) const {
  std::istringstream key(text(name + ".format"));
  std::string part[6];
  for (std::string& word : part) std::getline(key, word, ':');
  const Format format{row_named(kElements, part[0]).element,
                      std::stoll(part[1]),
                      std::stoll(part[2]),
                      row_named(kScales, part[3]).type,
                      parse<ScaleRule>(part[4], {"floor", "rceil", "even", "ceil"}),
                      part[5] == "zp"};
  return layout_of(format, integer(name + ".rows"), integer(name + ".cols"));
}

Quantized Request::quantized(const std::string& name) {
  return {{input<uint8_t>(name + ".data"), input(name + ".scale"), input<float>(name + ".global_scale"),
           input<int8_t>(name + ".zero_point")},
          layout(name)};
}

void* Request::scratch(int64_t bytes) {
  const Buffer& buffer = allocate("scratch", bytes, 0);
  poison(buffer.allocation + buffer.offset, bytes);
  reply("scratch_bytes", bytes);
  return buffer.allocation + buffer.offset;
}

void Request::reply(const std::string& name, const std::string& value) { replies_[name] = value; }
void Request::reply(const std::string& name, int64_t value) { reply(name, std::to_string(value)); }

}  // namespace qk::emulator

int main() {
  using namespace qk::emulator;
  for (;;) {
    Request request;
    if (!request.read(stdin)) return 0;
    const auto handler = handlers().find(request.text("problem"));
    if (handler == handlers().end()) fault("this program has no problem " + request.text("problem"));
    try {
      handler->second(request);
    } catch (const std::runtime_error& error) {
      request.reply("error", error.what());
    }
    request.reply("launches", take_launch_count());
    request.answer(stdout);
  }
}
