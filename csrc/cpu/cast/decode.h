// From packed codes to fp32.
#pragma once

#include "cpu/cast/scales.h"

namespace qk::cpu {
namespace {

// `decoder(codes, i)` gives the values of the kLanes codes from the ith on, divided by kFactor. It may read
// kSlack bytes past them.
template <int kWidth, int kTimes = 1>
struct ExactDecoder {
  static constexpr int bits = kWidth, kSlack = 0;
  static constexpr float kFactor = kTimes;
};

struct Int8Decoder : ExactDecoder<8> {
  QK_INLINE F operator()(const uint8_t* codes, int64_t i) const { return to_float(load_i8(codes + i)); }
};

struct E4m3Decoder : ExactDecoder<8, 256> {
  QK_INLINE F operator()(const uint8_t* codes, int64_t i) const { return load_e4m3(codes + i); }
};

struct E5m2Decoder : ExactDecoder<8> {
  QK_INLINE F operator()(const uint8_t* codes, int64_t i) const { return load_e5m2(codes + i); }
};

// Any 4-bit element.
struct TableDecoder : ExactDecoder<4> {
  Table values;

  QK_INLINE F operator()(const uint8_t* codes, int64_t i) const {
    return lookup(values, load_u4(codes + (i >> 1)));
  }
};

// Any other integer or float. Each lane takes the bytes that hold its code, and shifts the code to its top.
template <ElementKind kKind>
struct PackedDecoder {
  static constexpr int kSlack = 16;
  static constexpr float kFactor = 1;

  Element element;
  int bits;
  I bytes, up, down;

  QK_INLINE explicit PackedDecoder(const Element& e) : element(e), bits(e.bits), down(splat<I>(32 - bits)) {
    const I first = lane_numbers() * bits;
    bytes = (first >> 3) * 0x0101 + 0x0100;
    up = down - (kLanes == 4 ? first : first & 7);
  }

  QK_INLINE F operator()(const uint8_t* codes, int64_t i) const {
    const I code = I(words(codes, i * bits) << U(up)) >> down;
    return kKind == ElementKind::integer ? to_float(code) : decode_float<F>(code, element);
  }

 private:
  QK_INLINE U words(const uint8_t* codes, int64_t bit) const {
#if QK_LANES == 4  // Four codes fit one word, but may start in the middle of a byte.
    return splat<U>(load<uint32_t>(codes + (bit >> 3)) >> (bit & 7));
#else
    return load_shuffled(codes + (bit >> 3), U(bytes));
#endif
  }
};

using IntegerDecoder = PackedDecoder<ElementKind::integer>;
using FloatDecoder = PackedDecoder<ElementKind::floating>;

// Whether its element may be an integer, and so have zero points.
template <class Decoder>
constexpr bool kDecodesIntegers =
    std::is_same_v<Decoder, Int8Decoder> || std::is_same_v<Decoder, TableDecoder> ||
    std::is_same_v<Decoder, IntegerDecoder>;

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
    if (element.bits == 4) return use(TableDecoder{{}, load<Table>(values_)});
    if (element == kInt8) return use(Int8Decoder{});
    if (element == kE4m3) return use(E4m3Decoder{});
    if (element == kE5m2) return use(E5m2Decoder{});
    element.kind == ElementKind::integer ? use(IntegerDecoder(element)) : use(FloatDecoder(element));
  }

  QK_INLINE const uint8_t* codes(int64_t row, int64_t col) const {
    return q.data + row * q.layout.row_bytes + col * q.layout.element.bits / 8;
  }

  // A span's values, saturated at `limit`, then zeros to the end of a vector. `scales` is working space. The
  // codes `ahead` bytes on are prefetched.
  void read(int64_t row, const Span& span, float limit, SpanScales scales, float* out, int64_t ahead) const {
    read_scales(q, row, span, scales);
    const uint8_t* first = codes(row, span.first);
    const Source source{first, codes(q.layout.rows, 0) - first, ahead};
    with_decoder([&](auto decoder) {
      if constexpr (kDecodesIntegers<decltype(decoder)>) {
        if (scales.zero_points) return decode<true>(decoder, source, span, scales, limit, out);
      }
      decode<false>(decoder, source, span, scales, limit, out);
    });
  }

  Quantized q;

 private:
  struct Source {
    const uint8_t* codes;
    int64_t bytes_left, ahead;
  };

  template <bool kZeroPoints, class Decoder>
  static QK_INLINE void decode(const Decoder decoder, const Source source, const Span span,
                               const SpanScales scales, float limit, float* out) {
    const auto value = [scales, limit](F code, auto entry) {
      if constexpr (kZeroPoints) code -= entry(scales.zero_points);
      return clamp(code * Decoder::kFactor * entry(scales.multipliers), -limit, limit);
    };
    // The last few codes of the span, or of the matrix, are read from a padded copy.
    int64_t direct = span.count;
    if (Decoder::kSlack > 0 && source.bytes_left < span.count + Decoder::kSlack)
      direct = std::clamp<int64_t>((source.bytes_left - Decoder::kSlack) * 8 / decoder.bits, 0, direct);
    direct = direct / kSpanUnit * kSpanUnit;
    for_each_vector(span, direct, [=](int64_t i, auto entry) {
      prefetch(source.codes, (decoder.bits == 8 ? i : i * decoder.bits >> 3) + source.ahead);
      store(out + i, value(decoder(source.codes, i), entry));
    });
    if (direct == span.count) return;
    uint8_t last[kSpanUnit + 2 * Decoder::kSlack] = {};
    memcpy(last, source.codes + direct * decoder.bits / 8, packed_bytes(span.count - direct, decoder.bits));
    for (int64_t i = direct; i < span.count; i += kLanes) {
      const auto entry = [&](const float* entries) { return entry_at(span, entries, i); };
      store(out + i, first_lanes(value(decoder(last, i - direct), entry), span.count - i));
    }
  }

  float values_[16] = {};
};

}  // namespace
}  // namespace qk::cpu
