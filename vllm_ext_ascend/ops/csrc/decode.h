// Compressed matrices, decoded exactly into float32 vectors, 16 columns at a time.
#pragma once

#include <cstdint>
#include <cstring>
#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define USE_AVX2 1
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
constexpr int64_t kLanes = 8;
constexpr int64_t kGroup = 16;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  INLINE BFloat16(float value) {
    const uint32_t wide = load<uint32_t>(&value);
    const uint32_t nearest_even = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    bits = value == value ? nearest_even : 0x7FC0;
  }
  INLINE operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    return load<float>(&wide);
  }
};

// Sixteen consecutive columns of one row.
struct Group {
  Floats low, high;
};

// A weight is its value in decode() times row_scale(). decode_last() serves a row's final group,
// the only one that may be short.
struct Int4Matrix {
  const uint8_t* codes;
  const BFloat16* scales;
  int64_t rows, columns;

  INLINE Group decode(int64_t row, int64_t group) const {
    const int64_t index = row * (columns / kGroup) + group;
    const Floats scale = widen(scales[index]);
    const uint8_t* bytes = codes + index * (kGroup / 2);
    return {nibbles(bytes) * scale, nibbles(bytes + 4) * scale};
  }
  INLINE Group decode_last(int64_t row) const { return decode(row, columns / kGroup - 1); }
  INLINE float row_scale(int64_t) const { return 1; }
  INLINE void prefetch(int64_t row, int64_t group) const {
    __builtin_prefetch(codes + row * (columns / 2) + group * (kGroup / 2));
  }

 private:
  // Each lane moves its own nibble to the top, and the shift back extends its sign.
  static INLINE Floats nibbles(const uint8_t* bytes) {
    const Words top = (Words{} + load<uint32_t>(bytes)) << Words{28, 24, 20, 16, 12, 8, 4, 0};
    return __builtin_convertvector((Ints)top >> 28, Floats);
  }
  static INLINE Floats widen(const BFloat16& scale) {
#ifdef USE_AVX2
    return (Floats)_mm256_slli_epi32(_mm256_set1_epi16(scale.bits), 16);
#else
    return splat(scale);
#endif
  }
};

struct Fp8Matrix {
  const uint8_t* codes;
  const BFloat16* scales;
  int64_t rows, columns;

  INLINE Group decode(int64_t row, int64_t group) const {
    return over_256(codes + row * columns + group * kGroup);
  }
  INLINE Group decode_last(int64_t row) const {
    const int64_t start = (columns - 1) / kGroup * kGroup;
    if (start + kGroup == columns) return decode(row, start / kGroup);
    uint8_t padded[kGroup] = {};
    std::memcpy(padded, codes + row * columns + start, columns - start);
    return over_256(padded);
  }
  INLINE float row_scale(int64_t row) const { return 256 * float(scales[row]); }
  INLINE void prefetch(int64_t row, int64_t group) const {
    __builtin_prefetch(codes + row * columns + group * kGroup);
  }

 private:
#ifdef USE_AVX2
  // An e4m3 code with a zero put in front of its exponent is the float16 of its value over 256.
  static INLINE Group over_256(const uint8_t* bytes) {
    const __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(bytes)), 7);
    const __m256i halves = _mm256_and_si256(wide, _mm256_set1_epi16(int16_t(0xBF80)));
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  }
#else
  static INLINE Floats eight_over_256(const uint8_t* b) {
    const Ints code = {b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7]};
    const Ints magnitude = code & 0x7F;
    const Ints normal = (magnitude << 20) + ((127 - 7 - 8) << 23);
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-17f);
    const Ints is_normal = magnitude >= 8;
    const Ints sign = (Ints)((Words)(code & 0x80) << 24);
    return (Floats)((normal & is_normal) | (subnormal & ~is_normal) | sign);
  }
  static INLINE Group over_256(const uint8_t* bytes) {
    return {eight_over_256(bytes), eight_over_256(bytes + kLanes)};
  }
#endif
};
