// From a span of values and their multipliers to codes, or to the values that those codes stand for.
#pragma once

#include "cpu/cast/quotients.h"

namespace qk::cpu {
namespace {

template <class Encode>
QK_INLINE U bytes_of(const Group& v, Encode encode) {
  return saturated_bytes(encode(v[0]), encode(v[1]), encode(v[2]), encode(v[3]));
}

// An encoder takes values that are already divided by their scale: a vector, or a group, whose codes it gives
// as bytes and whose values it rounds in place. One that has a sign bit takes its groups as magnitudes, and
// leaves the signs to be copied in bulk.
struct IntegerEncoder {
  static constexpr bool kHasSignBit = false;

  Element element;

  QK_INLINE I encode(F v) const { return encode_integer(v, element); }
  QK_INLINE F round(F v) const { return round_integer(v, element); }

  QK_INLINE void round(Group& group) const {
    QK_UNROLL
    for (F& v : group) v = round(v);
  }

  // Anything too large saturates in the narrowing, and is clamped as a byte.
  QK_INLINE U encode(const Group& group) const {
    const SignedBytes codes = SignedBytes(bytes_of(group, [&](F v) {
      return bits_of(max_of(v, splat<F>(-element.max - 1)) + kIntegerAnchor) - bits_of(kIntegerAnchor);
    }));
    const int8_t largest = int8_t(element.max);
    return U(min_of(codes, splat<SignedBytes>(largest))) & ((1u << element.bits) - 1) * 0x01010101;
  }
};

// Its values are `code - zero point`. A lone vector takes the first of `zero_points`.
struct ZeroPointEncoder {
  static constexpr bool kHasSignBit = false;

  Element element;
  Group zero_points = {};

  QK_INLINE I encode(F v) const { return encode_integer(v, zero_points[0], element); }
  QK_INLINE F round(F v) const { return round_integer(v, zero_points[0], element); }

  QK_INLINE void round(Group& group) const {
    QK_UNROLL
    for (int j = 0; j < kGroupVectors; ++j) group[j] = round_integer(group[j], zero_points[j], element);
  }

  // As IntegerEncoder's. Below -256, no zero point brings a value back into range.
  QK_INLINE U encode(const Group& group) const {
    const auto code = [&](int j) {
      return bits_of(max_of(group[j], splat<F>(-256.0f)) + kIntegerAnchor) -
             bits_of(kIntegerAnchor - zero_points[j]);
    };
    const SignedBytes codes = SignedBytes(saturated_bytes(code(0), code(1), code(2), code(3)));
    return U(clamp(codes, int8_t(-element.max - 1), int8_t(element.max))) &
           ((1u << element.bits) - 1) * 0x01010101;
  }
};

// The encoder for a group, and for the vector at value `i`. Only zero points change along a span.
template <class Encoder, class Entries>
QK_INLINE const Encoder& for_group(const Encoder& encoder, const Quotients&, Entries) {
  return encoder;
}

template <class Entries>
QK_INLINE ZeroPointEncoder for_group(ZeroPointEncoder encoder, const Quotients& quotients, Entries entries) {
  entries(quotients.scales.zero_points, encoder.zero_points);
  return encoder;
}

template <class Encoder>
QK_INLINE const Encoder& for_vector(const Encoder& encoder, const Quotients&, int64_t) {
  return encoder;
}

QK_INLINE ZeroPointEncoder for_vector(ZeroPointEncoder encoder, const Quotients& quotients, int64_t i) {
  encoder.zero_points[0] = entry_at(quotients.span, quotients.scales.zero_points, i);
  return encoder;
}

struct FloatEncoder {
  static constexpr bool kHasSignBit = true;
  // AVX shifts by a count for each lane in one step, and by a common one in two. SSE2 has only the latter.
  using Shift = std::conditional_t<(kLanes > 4), I, int32_t>;

  Element element;
  Shift shift = Shift{} + (23 - element.mantissa_bits), sign_shift = Shift{} + (8 - element.bits);

  QK_INLINE I encode(F v) const { return encode_float(v, element, shift); }
  QK_INLINE F round(F v) const { return round_float(v, element); }

  QK_INLINE void round(Group& magnitudes) const {
    QK_UNROLL
    for (F& v : magnitudes) v = round_magnitude<F>(I(v), element);
  }

  // The top bit of each byte of `signs` counts.
  QK_INLINE U encode(const Group& magnitudes, U signs) const {
    return bytes_of(magnitudes, [&](F v) { return encode_magnitude<F>(I(v), element, shift); }) |
           (signs & 0x80808080) >> sign_shift;
  }
};

// For NF4, or a table within 0.001 of it. At bound i the cubic is within 0.47 of i - 7, so it finds the entry
// or the one below, and one comparison decides. That is half the work of encode_codebook's search.
struct Nf4Encoder {
  static constexpr bool kHasSignBit = false;

  Table values, upper;

  QK_INLINE explicit Nf4Encoder(const Codebook& book)
      : values(load<Table>(book.value)), upper(load<Table>(book.upper)) {}

  QK_INLINE I encode(F v) const { return index(v, guess(v)) & 15; }
  QK_INLINE F round(F v) const { return lookup(values, index(v, guess(v))); }

  QK_INLINE void round(Group& group) const {
    I indices[kGroupVectors];
    find(group, indices);
    QK_UNROLL
    for (int j = 0; j < kGroupVectors; ++j) group[j] = lookup(values, indices[j]);
  }

  QK_INLINE U encode(const Group& group) const {
    I i[kGroupVectors];
    find(group, i);
    return saturated_bytes(i[0] & 15, i[1] & 15, i[2] & 15, i[3] & 15);
  }

 private:
  // These give an index in the low four bits.
  QK_INLINE I guess(F v) const {
    const F t = min_of(max_of(v, splat<F>(-0.85f)), splat<F>(0.862f));  // Just past the outer bounds.
    const F slope = multiply_add(multiply_add(t, splat<F>(-4.83f), splat<F>(-0.65f)), t, splat<F>(11.73f));
    return bits_of(multiply_add(slope, t, splat<F>(kIntegerAnchor + 7)));
  }

  QK_INLINE I index(F v, I guess) const { return v > lookup(upper, guess) ? guess + 1 : guess; }

  // A step for every vector before the next step, since each waits long for the last.
  QK_INLINE void find(const Group& group, I (&indices)[kGroupVectors]) const {
    QK_UNROLL
    for (int j = 0; j < kGroupVectors; ++j) indices[j] = guess(group[j]);
    QK_UNROLL
    for (int j = 0; j < kGroupVectors; ++j) indices[j] = index(group[j], indices[j]);
  }
};

// An instruction set with a quicker encoder of its own adds a more specific overload.
template <class Encoder, class Use>
QK_INLINE auto with_quickest(const Encoder& encoder, Use use) {
  return use(encoder);
}

template <class Use>
QK_INLINE auto with_encoder(const Layout& layout, Use use) {
  const Element& element = layout.element;
  if (layout.has_zero_point) return use(ZeroPointEncoder{element});
  if (element.kind == ElementKind::integer) return use(IntegerEncoder{element});
  if (element.kind == ElementKind::floating) return use(FloatEncoder{element});
  static constexpr Codebook kBook = nf4_codebook();
  return with_quickest(Nf4Encoder(kBook), use);
}

constexpr int64_t kWriteAhead = 2048;  // Bytes.

// Veltkamp's splitting. It rounds ties to even, and is for values far from fp32's limits that are not -0.
QK_INLINE F rounded_to_bfloat(F value) {
  const F raised = value * 65537.0f;
  return raised + (value - raised);
}

// Two vectors of codes' values times their scales, in a 16-bit dtype. bfloat16 interleaves them.
template <DType kDtype>
QK_INLINE U narrowed(F a, F b, bool is_uncorrected) {
  if constexpr (kDtype == DType::float16) return narrow_to_halves(a, b);
  // Values are never approximate. So an uncorrected scale is a power of two, and its product with a code is a
  // bfloat already.
  if (!is_uncorrected) a = rounded_to_bfloat(a), b = rounded_to_bfloat(b);
  return U(a) >> 16 | U(b);
}

// A group's values as they are stored.
template <DType kDtype>
struct Stored {
  U part[size_of(kDtype)];
};

// Of the codes for quotients `v`, without their sign bits.
template <DType kDtype, class Encoder>
QK_INLINE Stored<kDtype> stored_values(const Encoder& encoder, Group& v, const Group& multipliers,
                                       bool is_uncorrected) {
  encoder.round(v);
  QK_UNROLL
  for (int j = 0; j < kGroupVectors; ++j) v[j] *= multipliers[j];
  if constexpr (kDtype == DType::float32) {
    return {U(v[0]), U(v[1]), U(v[2]), U(v[3])};
  } else {
    return {narrowed<kDtype>(v[0], v[1], is_uncorrected), narrowed<kDtype>(v[2], v[3], is_uncorrected)};
  }
}

// Writes whole vectors of kDtype. `out` may be the input. NaN stays, and values saturate at the range of the
// dtype.
template <DType kDtype, class Encoder>
__attribute__((noinline)) void round_span(const Encoder encoder, const Quotients quotients, uint8_t* out,
                                          bool past_cache) {
  constexpr int64_t kSize = size_of(kDtype);
  constexpr float kLimit = finite_max(kDtype);
  using Groups = GroupLayout<kDtype, Encoder::kHasSignBit, kDtype == DType::bfloat16>;
  const int64_t done = quotients.for_each_fast_group<Groups>(
      [&](int64_t i, Group& v, auto entries, bool is_uncorrected) __attribute__((always_inline)) {
        Group multipliers;
        entries(quotients.scales.multipliers, multipliers);
        const Stored<kDtype> stored =
            stored_values<kDtype>(for_group(encoder, quotients, entries), v, multipliers, is_uncorrected);
        QK_UNROLL
        for (int j = 0; j < kSize; ++j) {
          const int64_t byte = i * kSize + j * sizeof(U);
          U bytes = stored.part[j];
          if constexpr (Encoder::kHasSignBit)
            bytes |= load<U>(offset(quotients.x.data, byte)) & (kSize == 4 ? 0x80000000 : 0x80008000);
          uint8_t* to = out + byte;
          if (past_cache) {
            store_past_cache(to, bytes);
          } else {
            if (j * sizeof(U) % 64 == 0) prefetch<true>(to, kWriteAhead);
            store(to, bytes);
          }
        }
      });
  quotients.for_each_from(done, [&](int64_t i, F v, F multiplier) {
    prefetch<true>(out, i * kSize + kWriteAhead);
    const F value = for_vector(encoder, quotients, i).round(v) * multiplier;
    store_values(out + i * kSize, kDtype, v != v ? v : clamp(value, -kLimit, kLimit));
  });
}

// A byte for each of a group's values, with its sign.
template <DType kDtype>
QK_INLINE U sign_bytes(const uint8_t* group) {
  if constexpr (size_of(kDtype) == 2) return saturated_bytes(load<H>(group), load<H>(group + sizeof(H)));
  const auto bits = [&](int j) { return load<I>(group + j * sizeof(I)); };
  return saturated_bytes(bits(0), bits(1), bits(2), bits(3));
}

// One code a byte, in whole vectors. Returns whether any value or multiplier was NaN, whose codes are
// arbitrary.
template <DType kDtype, class Encoder>
__attribute__((noinline)) bool encode_span(const Encoder encoder, const Quotients quotients, uint8_t* codes) {
  using Groups = GroupLayout<kDtype, Encoder::kHasSignBit>;
  const int64_t done = quotients.for_each_fast_group<Groups>(
      [&](int64_t i, const Group& v, auto entries, bool) __attribute__((always_inline)) {
        prefetch<true>(codes, i + kWriteAhead / 4);
        if constexpr (Encoder::kHasSignBit) {
          const U signs = sign_bytes<kDtype>(offset(quotients.x.data, i * size_of(kDtype)));
          store(codes + i, encoder.encode(v, signs));
        } else {
          store(codes + i, for_group(encoder, quotients, entries).encode(v));
        }
      });
  if (done == quotients.span.count) return false;
  I top{};
  quotients.for_each_from(done, [&](int64_t i, F v, F) {
    prefetch<true>(codes, i + kWriteAhead / 4);
    store_u8(codes + i, for_vector(encoder, quotients, i).encode(v));
    top = max_of(top, magnitude_bits(v));
  });
  return reduce<Max>(top) > kInfBits;
}

// Corrects encode_span's codes: zero under a NaN multiplier, and otherwise `nan_code` for a NaN.
void encode_nans(int32_t nan_code, const Quotients& quotients, uint8_t* codes) {
  for (int64_t i = 0; i < quotients.span.count; i += kLanes) {
    const F v = quotients.vector(i), multiplier = entry_at(quotients.span, quotients.scales.multipliers, i);
    store_u8(codes + i, multiplier != multiplier ? I{} : v != v ? splat<I>(nan_code) : load_u8(codes + i));
  }
}

}  // namespace
}  // namespace qk::cpu
