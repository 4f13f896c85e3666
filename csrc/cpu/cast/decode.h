// From packed codes to fp32.
#pragma once

#include "cpu/cast/scales.h"

namespace qk::cpu {
namespace {

// A decoder reads kLanes codes, and no byte more, and returns their values divided by kFactor.
struct Int8Decoder {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;
  QK_INLINE F operator()(const uint8_t* p) const { return to_float(load_i8(p)); }
};

struct E4m3Decoder {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 256;
  QK_INLINE F operator()(const uint8_t* p) const { return load_e4m3(p); }
};

struct E5m2Decoder {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;
  QK_INLINE F operator()(const uint8_t* p) const { return load_e5m2(p); }
};

// Any 4-bit element.
struct TableDecoder {
  static constexpr int kBits = 4;
  static constexpr float kFactor = 1;
  Table values;
  QK_INLINE F operator()(const uint8_t* p) const { return lookup(values, load_u4(p)); }
};

// Any other element.
template <int kWidth>
struct GeneralDecoder {
  static constexpr int kBits = kWidth;
  static constexpr float kFactor = 1;
  Element element;
  QK_INLINE F operator()(const uint8_t* p) const {
    const I codes = kBits == 6 ? load_u6(p) : load_u8(p);
    return element.kind == ElementKind::integer ? decode_integer<F>(codes, element)
                                                : decode_float<F>(codes, element);
  }
};

// A quantized matrix, ready to be read.
class Reader {
 public:
  explicit Reader(const Quantized& q) : q(q) {
    for (int32_t code = 0; code < 16 && q.layout.element.bits == 4; ++code)
      values_[code] = decode_element(code, q.layout.element);
  }

  template <class Use>
  QK_INLINE void with_decoder(Use use) const {
    const Element& element = q.layout.element;
    if (element.bits == 4) return use(TableDecoder{load<Table>(values_)});
    if (element.bits == 6) return use(GeneralDecoder<6>{element});
    if (element == kInt8) return use(Int8Decoder{});
    if (element == kE4m3) return use(E4m3Decoder{});
    if (element == kE5m2) return use(E5m2Decoder{});
    use(GeneralDecoder<8>{element});
  }

  QK_INLINE const uint8_t* codes(int64_t row, int64_t col) const {
    return q.data + row * q.layout.row_bytes + col * q.layout.element.bits / 8;
  }

  // A span's values, saturated at `limit`, then zeros to the end of a vector. `multipliers` is working space
  // of scale_capacity(). The codes `ahead` bytes on are prefetched.
  void read(int64_t row, const Span& span, float limit, float* multipliers, float* out, int64_t ahead) const {
    read_multipliers(q, row, span, multipliers);
    with_decoder(
        [&](auto decoder) { decode(decoder, codes(row, span.first), span, multipliers, limit, out, ahead); });
  }

  Quantized q;

 private:
  template <class Decoder>
  static QK_INLINE void decode(const Decoder decoder, const uint8_t* codes, const Span span,
                               const float* multipliers, float limit, float* out, int64_t ahead) {
    const auto value = [&](const uint8_t* p, F multiplier) {
      return clamp(decoder(p) * Decoder::kFactor * multiplier, -limit, limit);
    };
    const int64_t whole = span.count / kLanes * kLanes;
    for_each_vector(span, whole, multipliers, [&](int64_t i, F multiplier) {
      const uint8_t* p = codes + (i >> 2) * (Decoder::kBits / 2);
      prefetch(p, ahead);
      store(out + i, value(p, multiplier));
    });
    if (whole == span.count) return;
    uint8_t last[kLanes] = {};
    memcpy(last, codes + whole * Decoder::kBits / 8, packed_bytes(span.count - whole, Decoder::kBits));
    store(out + whole, first_lanes(value(last, multiplier_at(span, multipliers, whole)), span.count - whole));
  }

  float values_[16] = {};
};

}  // namespace
}  // namespace qk::cpu
