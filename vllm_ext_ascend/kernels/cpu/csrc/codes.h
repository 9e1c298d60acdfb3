// The kinds of code. Each lane of a vector holds a word of kCodes consecutive codes, and is
// decoded on its own, so the lanes may run along a row or across rows.
//
// floats() gives one vector for each code of a word, and pairs() one for every two, in BF16: codes
// first(j) and second(j). Both are exact, in multiples of kUnit.
//
// Codes that have a kBias can be multiplied as integers. In a strip, where laid() has been applied
// to them, bytes() and shorts() give each one's value in multiples of kStep, plus kBias.
#pragma once

#include <type_traits>

#include "floats.h"

// Two's complement, or e2m1 if `Floating`.
template <bool Floating>
struct Nibbles {
  static constexpr int kCodes = 8, kBias = Floating ? 12 : 8;
  static constexpr float kStep = Floating ? 0.5 : 1;
  static constexpr uint32_t kFlips = Floating ? 0 : 0x88888888;
  static constexpr int first(int j) { return j; }
  static constexpr int second(int j) { return j + 4; }

#if USE_AVX512
  static constexpr float kUnit = 1;
  static constexpr Floats kValues =
      Floating ? Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}
               : Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  static INLINE void floats(Words w, Floats (&to)[8]) {
    UNROLL for (int j = 0; j < 8; ++j) to[j] = permute(kValues, (Ints)(w >> 4 * j));
  }
#elif USE_AVX2
  // A nibble at the top of its lane has the lane's sign. For e2m1, a byte of twice its value does.
  static constexpr float kUnit = Floating ? 0x1p-25f : 0x1p-28f;
  static INLINE void floats(Words w, Floats (&to)[8]) {
    const Words bytes[] = {Floating ? doubled(w) : w << 4 & 0xF0F0F0F0,
                           Floating ? doubled(w >> 4) : w & 0xF0F0F0F0};
    UNROLL for (int j = 0; j < 8; ++j) {
      const Ints to_top = ((lane_numbers() & 3) * 4 + j / 2) << 24 | 0x808080;
      to[j] = to_floats((Ints)_mm256_shuffle_epi8((Raw)bytes[j % 2], (Raw)to_top));
    }
  }

  // Looks up the lower nibble of each byte.
  static INLINE Words doubled(Words w) {
    const HalfRaw table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    return (Words)_mm256_shuffle_epi8(_mm256_set_m128i(table, table), (Raw)(w & 0x0F0F0F0F));
  }
#else
  static constexpr float kUnit = 1;
  static INLINE void floats(Words w, Floats (&to)[8]) {
    UNROLL for (int j = 0; j < 8; ++j) {
      const Ints top = (Ints)(w << (28 - 4 * j));
      to[j] = Floating ? from_e2m1(top) : to_floats(top >> 28);
    }
  }

  // Reads the top nibble of each lane. Its subnormals are 0 and 0.5.
  static INLINE Floats from_e2m1(Ints top) {
    const Ints size = top >> 6 & 7 << 22, half = Ints{} + (126 << 23);
    return (Floats)((size < 2 << 22 ? (size != 0) & half : size + half) | (top & INT32_MIN));
  }
#endif

#ifdef MM
  // Codes j, j + 2, j + 4 and j + 6.
  static INLINE Words bytes(Words w, int j) {
    const Words nibbles = w >> 4 * j & 0x0F0F0F0F;
    if (!Floating) return nibbles;
    constexpr int32_t a = 0x0F0E0D0C, b = 0x18141210, c = 0x090A0B0C, d = 0x00040608;
    constexpr int32_t table[] = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
    return (Words)MM(shuffle_epi8)(load<Raw>(table), (Raw)nibbles);
  }

  // Codes j and j + 4.
  static INLINE Words shorts(Words w, int j) {
    if (Floating) return j < 2 ? bytes(w, j) & 0x00FF00FF : (Words)((Halves)bytes(w, j - 2) >> 8);
    const Words shifted = (Words)((Halves)w >> 4 * j);
    return j < 3 ? shifted & 0x000F000F : shifted;
  }
#endif

#if USE_BF16
  // The lookup reads five bits, so the table holds the values twice.
  static INLINE void pairs(Words w, Words (&to)[4]) {
    Floats even = {}, odd = {};
    UNROLL for (int i = 0; i < kLanes; ++i)
      even[i] = kValues[2 * i % 16], odd[i] = kValues[2 * i % 16 + 1];
    const Raw table = (Raw)pair_up(even, odd);
    UNROLL for (int j = 0; j < 4; ++j)
      to[j] = (Words)_mm512_permutexvar_epi16((Raw)(w >> 4 * j), table);
  }
#endif
};

using Int4 = Nibbles<false>;
using Fp4 = Nibbles<true>;

struct ByteCodes {
  static constexpr int kCodes = 4;
  static constexpr int first(int j) { return 2 * j; }
  static constexpr int second(int j) { return 2 * j + 1; }

#if USE_BF16
 protected:
  // The two bytes of 128 BF16 values.
  struct Table {
    alignas(64) uint8_t low[128] = {}, high[128] = {};
    // `mantissa` has a leading one at bit 7 or below, where it stands for 2 ** `exponent`.
    constexpr void set(int index, int exponent, int mantissa) {
      for (; mantissa < 128; mantissa *= 2) --exponent;
      const int bits = (exponent + 127) << 7 | (mantissa & 127);
      low[index] = bits & 0xFF, high[index] = bits >> 8;
    }
  };

  // Looks each byte of `indices` up by its lower seven bits.
  static INLINE Raw find(const uint8_t* bytes, Raw indices) {
    return _mm512_permutex2var_epi8(load<Raw>(bytes), indices, load<Raw>(bytes + 64));
  }

  static INLINE void join(Raw low, Raw high, Words signs, Words (&to)[2]) {
    high = (Raw)((Words)high | (signs & 0x80808080));
    UNROLL for (int j = 0; j < 2; ++j) {
      const Ints interleave = (lane_numbers() * 4 + 2 * j) * 0x01010101 + 0x41014000;
      to[j] = (Words)_mm512_permutex2var_epi8(low, (Raw)interleave, high);
    }
  }
#endif
};

struct Int8 : ByteCodes {
  static constexpr int kBias = 128;
  static constexpr float kUnit = 1, kStep = 1;
  static constexpr uint32_t kFlips = 0x80808080;

  static INLINE Words bytes(Words w, int) { return w; }
  // Codes j and j + 2.
  static INLINE Words shorts(Words w, int j) {
    return j ? (Words)((Halves)w >> 8) : w & 0x00FF00FF;
  }

  static INLINE void floats(Words w, Floats (&to)[4]) {
    UNROLL for (int j = 0; j < 4; ++j) to[j] = to_floats((Ints)(w << (24 - 8 * j)) >> 24);
  }

#if USE_BF16
  // Magnitudes are looked up. 128 takes the place of 0, whose lower byte it shares.
  static INLINE void pairs(Words w, Words (&to)[2]) {
    static constexpr Table table = [] {
      Table table;
      for (int size = 1; size <= 128; ++size) table.set(size & 127, 7, size);
      return table;
    }();
    const Raw sizes = _mm512_abs_epi8((Raw)w);
    const __mmask64 nonzero = _mm512_test_epi8_mask(sizes, sizes);
    join(find(table.low, sizes), _mm512_maskz_mov_epi8(nonzero, find(table.high, sizes)), w, to);
  }
#endif
};

INLINE Words lower_halves_first(Words w) {
#if USE_AVX512
  const Ints even = (lane_numbers() & 7) * 4 + (lane_numbers() >> 3);
  return (Words)_mm512_permutexvar_epi16((Raw)(even * 0x10001 + 0x20000), (Raw)w);
#elif USE_AVX2
  constexpr int32_t a = 0x05040100, b = 0x0D0C0908, c = 0x07060302, d = 0x0F0E0B0A;
  const Raw sorted = _mm256_shuffle_epi8((Raw)w, (Raw)Ints{a, b, c, d, a, b, c, d});
  return (Words)_mm256_permute4x64_epi64(sorted, 0xD8);
#else
  const Shorts s = (Shorts)w;
  return (Words)Shorts{s[0], s[2], s[4], s[6], s[1], s[3], s[5], s[7]};
#endif
}

// The first half of a vector of float16, and the second.
INLINE void split_float16(Shorts halves, Floats& first, Floats& second) {
#if USE_AVX512
  const auto upper = (LaneHalves)_mm512_extracti64x4_epi64((Raw)halves, 1);
#elif USE_AVX2
  const auto upper = (LaneHalves)_mm256_extracti128_si256((Raw)halves, 1);
#else
  const auto upper = load<LaneHalves>(reinterpret_cast<const char*>(&halves) + kVector / 2);
#endif
  first = from_float16(load<LaneHalves>(&halves)), second = from_float16(upper);
}

// An e4m3 code with a zero put in front of its exponent is the float16 of its value over 256.
struct Fp8 : ByteCodes {
  static constexpr int kBias = 0;
  static constexpr float kUnit = 256;
  static constexpr uint32_t kFlips = 0;

  static INLINE void floats(Words w, Floats (&to)[4]) { sorted_floats(lower_halves_first(w), to); }

  static INLINE void sorted_floats(Words w, Floats (&to)[4]) {
    UNROLL for (int j = 0; j < 2; ++j)
      split_float16((j ? (Shorts)w : (Shorts)w << 8) >> 1 & int16_t(0xBF80), to[j], to[j + 2]);
  }

#if USE_BF16
  static INLINE void pairs(Words w, Words (&to)[2]) {
    static constexpr Table table = [] {
      Table table;
      for (int code = 1; code < 128; ++code)
        if (code < 8) table.set(code, 1 - 7 - 8, code << 4);
        else table.set(code, (code >> 3) - 7 - 8, (8 | (code & 7)) << 4);
      return table;
    }();
    join(find(table.low, (Raw)w), find(table.high, (Raw)w), w, to);
  }
#endif
};

// Saves the sorting, so lane i gets codes 2i and 2i + 1 of each half of a vector. That does for a
// row whose vectors each lie within one group.
struct UnsortedFp8 : Fp8 {
  static INLINE void floats(Words w, Floats (&to)[4]) { sorted_floats(w, to); }
};

// Dense weights, which torch multiplies slowly on a CPU that has no instructions for their dtype.
template <Dtype dtype>
struct Dense {
  static constexpr int kCodes = 2, kBias = 0;
  static constexpr float kUnit = 1;
  static constexpr uint32_t kFlips = 0;

  static INLINE void floats(Words w, Floats (&to)[2]) {
    if (dtype == kFloat16) split_float16((Shorts)lower_halves_first(w), to[0], to[1]);
    else to[0] = (Floats)(w << 16), to[1] = (Floats)(w & 0xFFFF0000);
  }
};

// A strip holds its words ready for decoding: integers unsigned, and on AVX2 the halves of FP8 sorted.
template <class Codes>
constexpr bool kSorted = kLanes == 8 && std::is_same_v<Codes, Fp8>;

template <class Codes>
INLINE Words laid(Words w) {
  return kSorted<Codes> ? lower_halves_first(w) : w ^ Codes::kFlips;
}

template <class Codes>
INLINE void laid_floats(Words w, Floats (&to)[Codes::kCodes]) {
  if constexpr (kSorted<Codes>) Codes::sorted_floats(w, to);
  else Codes::floats(w ^ Codes::kFlips, to);
}
