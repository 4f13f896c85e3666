// The type of an operator's `str` argument.
//
// Do not use std::string for one: torch's stable headers up to 2.13 leak a copy of it on every call.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <ostream>
#include <string_view>

namespace qk::ops {

// It holds its own characters, since allocating them would show in a small call's time. Nothing that an
// operator takes is as long as the buffer, so a text that is cut short is refused all the same.
class Text {
 public:
  Text(const char* data, size_t length) : length_(std::min(length, sizeof(data_))) {
    while (length_ < length && length_ > 0 && (data[length_] & 0xC0) == 0x80) --length_;  // Whole UTF-8.
    std::copy_n(data, length_, data_);
  }

  operator std::string_view() const { return {data_, length_}; }
  bool operator==(std::string_view other) const { return std::string_view(*this) == other; }
  bool operator!=(std::string_view other) const { return !(*this == other); }
  friend std::ostream& operator<<(std::ostream& out, const Text& text) {
    return out << std::string_view(text);
  }

 private:
  char data_[96];
  size_t length_;
};

using OptionalText = std::optional<Text>;

}  // namespace qk::ops

template <>
struct torch::stable::detail::ToImpl<qk::ops::Text> {
  static qk::ops::Text call(StableIValue value, uint64_t, bool) {
    const StringHandle handle = torch::stable::detail::to<StringHandle>(value);
    const char* data = "";
    size_t length = 0;
    torch_string_c_str(handle, &data);
    torch_string_length(handle, &length);
    qk::ops::Text text(data, length);
    torch_delete_string(handle);
    return text;
  }
};
