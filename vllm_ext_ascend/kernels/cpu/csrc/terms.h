// The ways in which inputs meet a strip's codes. Each turns a block of inputs into words of kTerms,
// and a word of codes into parts of as many. dot() adds their products to each lane of a Sum.
#pragma once

#include <cmath>

#include "job.h"

// A block's sum starts at `offset`. It is worth `step` for each unit, less `sum` for each unit of a
// zero point.
struct alignas(16) BlockHeader {
  float step, sum;
  int32_t offset;
};

template <class Codes, class Math>
struct FloatTerms : Math {
  using Sum = Floats;
  static constexpr int kTerms = Math::kTerms;
  static_assert(kTerms == 1 || Codes::kCodes == 4, "only bytes pair up with their neighbours");
  static constexpr bool kSlowSums = true, kMayBeCoarse = false;

  static int64_t block(const Layout&) { return 128; }

  static INLINE BlockHeader pack(const Floats* x, int vectors, char* to) {
    Floats sum = {};
    for (int i = 0; i < vectors; ++i, to += kVector / kTerms) {
      sum += x[i];
      if constexpr (kTerms == 1) store(to, x[i]);
      else store(to, to_bfloat16(x[i]));
    }
    return {Codes::kUnit, total(sum) / Codes::kUnit, 0};
  }

  static INLINE Words part(Words codes, int j) {
    if constexpr (kTerms == 1) {
      Floats values[Codes::kCodes];
      laid_floats<Codes>(codes, values);
      return (Words)values[j];
    } else {
      Words pairs[Codes::kCodes / 2];
      Codes::pairs(codes ^ Codes::kFlips, pairs);
      return pairs[j];
    }
  }

  static INLINE Sum start(const BlockHeader&) { return Sum{}; }
  static INLINE Floats floats(Sum sum) { return sum; }
};

#ifdef MM
// As integers, magnitudes keep their order, and a NaN is the largest.
INLINE Ints largest_magnitude(const Floats* x, int vectors) {
  Ints most = {};
  for (int i = 0; i < vectors; ++i) most = larger(most, (Ints)magnitude(x[i]));
  return across(most, larger<Ints>);
}

// Puts inputs in the order of a word's parts: part j has every (kCodes / Terms)th code from j on.
template <class Codes, int Terms>
INLINE Floats in_parts(Floats x) {
  if (Codes::kCodes == Terms) return x;
  const Ints lanes = lane_numbers(), within = lanes & (Codes::kCodes - 1);
  return permute(x, lanes - within + within / Terms + within % Terms * (Codes::kCodes / Terms));
}

INLINE Floats inverse(Floats x) { return x > 0x1p-118f ? 1 / x : Floats{}; }

// Inputs as int16, in steps of a power of two. A BF16 input that is at least 1/128 of its block's
// largest is exact.
template <class Codes>
struct Int16Terms {
  using Sum = Ints;
  static constexpr int kTerms = 2;
#if USE_VNNI
  static constexpr bool kSlowSums = true, kMayBeCoarse = true;
#else
  static constexpr bool kSlowSums = false, kMayBeCoarse = true;
#endif

  static int64_t block(const Layout&) { return 128; }

  static INLINE BlockHeader pack(const Floats* x, int vectors, char* to) {
    const Ints most = largest_magnitude(x, vectors);
    const Ints exponent = larger(most >> 23, Ints{} + 15) - 14;
    const Floats factor = (Floats)((254 - exponent) << 23);
    Ints sums = {};
    for (int i = 0; i < vectors; ++i, to += kVector / 2) {
      const Ints codes = (Ints)MM(cvtps_epi32)(in_parts<Codes, 2>(x[i]) * factor);
      store(to, to_halves((Words)codes & 0xFFFF));
      sums = (Ints)((Words)sums + (Words)codes);
    }
    const uint32_t sum = total((Words)sums);
    const float step = most[0] ? ((Floats)(exponent << 23))[0] * Codes::kStep : 0;
    return {step, float(int32_t(sum)), int32_t(sum * -Codes::kBias)};
  }

  // Whether a few huge inputs have made the steps too coarse for the others. The error's root mean
  // square must be under 1/1024 of a size that 1/16 of the inputs reach, not counting zeros.
  static bool coarse(const Layout& w, const char* x, double squared_steps, Ints most) {
    const float size = std::sqrt(squared_steps / 12) * (1024 / Codes::kStep);
    if (most[0] >= 0x7F800000) return true;
    Ints reach = {}, nonzero = {};
    for (int64_t column = 0; column < w.columns; column += kLanes) {
      const Floats sizes = magnitude(load_floats(x, w.dtype, column, w.columns));
      reach -= sizes >= size, nonzero -= sizes > 0;
      if (column % 256 == 0 && 16 * total(reach) >= w.columns) return false;
    }
    return 16 * total(reach) < total(nonzero);
  }

  static INLINE Words part(Words codes, int j) { return Codes::shorts(codes, j); }
  static INLINE Sum start(const BlockHeader& header) { return Sum{} + header.offset; }
  static INLINE Floats floats(Sum sum) { return to_floats(sum); }

  static INLINE Sum dot(Sum sum, Words w, Words x) {
#if USE_VNNI && USE_AVX512
    return (Sum)_mm512_dpwssd_epi32((Raw)sum, (Raw)w, (Raw)x);
#elif USE_VNNI
    return (Sum)_mm256_dpwssd_avx_epi32((Raw)sum, (Raw)w, (Raw)x);
#else
    return settled(sum + (Sum)MM(madd_epi16)((Raw)w, (Raw)x));
#endif
  }
};

// Inputs rounded to int8. Blocks are short, so that an outlier spoils few others, unless a rotation
// has spread it.
//
// Without VNNI this is for nibbles alone, since `maddubs` would saturate on bytes. Each lane then has
// two sums of 16 bits. They may wrap around on the way, but with the offset they end within range.
template <class Codes>
struct Int8Terms {
  static constexpr int kTerms = 4;
  static constexpr bool kMayBeCoarse = false;
#if USE_VNNI
  using Sum = Ints;
  static constexpr bool kSlowSums = true;
  static constexpr int64_t kWidest = 128;
#else
  using Sum = Halves;
  static constexpr bool kSlowSums = false;
  static constexpr int64_t kWidest = Codes::kBias > 8 ? 32 : 64;
  static_assert(kWidest / 2 * Codes::kBias * 127 <= INT16_MAX);
#endif

  static int64_t block(const Layout& w) { return std::clamp<int64_t>(w.rotation, 32, kWidest); }

  static INLINE BlockHeader pack(const Floats* x, int vectors, char* to) {
    const Floats step = (Floats)largest_magnitude(x, vectors) * (1.0f / 127), factor = inverse(step);
    Words sums = {};
    for (int i = 0; i < vectors; ++i, to += kLanes) {
      const Ints codes = (Ints)MM(cvtps_epi32)(in_parts<Codes, 4>(x[i]) * factor);
      store(to, to_bytes(codes));
      sums += (Words)codes;
    }
#if USE_VNNI
    const int32_t sum = total(sums);
    const uint32_t offset = uint32_t(sum) * -Codes::kBias;
#else
    const uint32_t both = total(sums << (Words)(lane_numbers() & 2) * 8);
    const int16_t lower = both, upper = (both - lower) >> 16;
    const int32_t sum = lower + upper;
    const uint32_t offset = uint16_t(lower * -Codes::kBias) | uint32_t(upper * -Codes::kBias) << 16;
#endif
    return {step[0] * Codes::kStep, float(sum), int32_t(offset)};
  }

  static INLINE Words part(Words codes, int j) { return Codes::bytes(codes, j); }
  static INLINE Sum start(const BlockHeader& header) { return (Sum)(Ints{} + header.offset); }

  static INLINE Sum dot(Sum sum, Words w, Words x) {
#if USE_VNNI && USE_AVX512
    return (Sum)_mm512_dpbusd_epi32((Raw)sum, (Raw)w, (Raw)x);
#elif USE_VNNI
    return (Sum)_mm256_dpbusd_avx_epi32((Raw)sum, (Raw)w, (Raw)x);
#else
    return settled(sum + (Sum)MM(maddubs_epi16)((Raw)w, (Raw)x));
#endif
  }

  static INLINE Floats floats(Sum sum) {
#if USE_VNNI
    return to_floats(sum);
#else
    return to_floats((Ints)MM(madd_epi16)((Raw)sum, (Raw)(Shorts{} + 1)));
#endif
  }
};
#endif
