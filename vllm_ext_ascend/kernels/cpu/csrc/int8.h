// Tiles for VNNI, which round. Inputs become int8 with a scale for each block of 32, so that an
// outlier spoils few others. Weights become int8 with a scale for each row of a panel.
#pragma once

#include "panel.h"

struct Int8Tiles {
  static constexpr int kTerms = 4, kDepth = 256, kTokens = 3, kBlock = kPadding;
  static constexpr int kBlocks = kDepth / kBlock;
  // Weights are unsigned, with 128 added. `offsets` take that out of the sums again.
  struct Inputs {
    int8_t codes[kDepth];
    int32_t offsets[kBlocks];
    float scales[kBlocks];
  };
  struct Panel {
    Words terms[kDepth / kTerms][kStrips];
    Sums scales;
  };

  static void pack(const Weight& w, const char* x, int64_t start, Inputs& to) {
    constexpr int vectors = kBlock / kLanes;
    for (int b = 0; b < kBlocks; ++b) {
      Floats values[vectors];
      Ints most = {}, sum = {};
      UNROLL for (int v = 0; v < vectors; ++v) {
        values[v] = load_floats(x, w.dtype, start + b * kBlock + v * kLanes, w.columns);
        most = larger(most, (Ints)magnitude(values[v]));  // As integers, a NaN is the largest.
      }
      const Floats step = (Floats)across(most, larger<Ints>) * (1.0f / 127), factor = inverse(step);
      UNROLL for (int v = 0; v < vectors; ++v) {
        const Ints codes = (Ints)MM(cvtps_epi32)(values[v] * factor);
        store(to.codes + b * kBlock + v * kLanes, __builtin_convertvector(codes, LaneBytes));
        sum += codes;
      }
      to.offsets[b] = (across(sum, [](Ints a, Ints b) { return a + b; }) * -128)[0];
      to.scales[b] = step[0];
    }
  }

  template <class Codes>
  static INLINE void decode(const Strip& strip, Panel& panel, int s) {
    if (std::is_same_v<Codes, Int8> && !strip.scaled && !strip.has_zeros) {
      for (int64_t i = 0; i < strip.count; ++i) panel.terms[i][s] = strip.words[i] ^ 0x80808080;
      panel.scales[s] = splat(1);
      return;
    }
    constexpr int parts = Codes::kCodes / kTerms;
    constexpr float unit = std::is_same_v<Codes, Fp8> ? 1 / Codes::kUnit : 1;
    panel.scales[s] = largest(strip, Codes{}) * (1.0f / 127);
    const Floats factor = inverse(panel.scales[s]) * unit;
    strip.decode<Codes>(factor, [&](int64_t i, const Floats* values, Floats scale) INLINED {
      UNROLL for (int j = 0; j < parts; ++j) {
        // Adding 2^23 rounds a float, and leaves the integer in its lowest bits.
        Words bytes[4];
        UNROLL for (int b = 0; b < 4; ++b)
          bytes[b] = (Words)(values[4 * j + b] * scale + (0x1p23f + 128));
        panel.terms[i * parts + j][s] =
            (bytes[0] & 0xFF) | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
      }
    });
  }

  template <int Tokens>
  static INLINE void multiply(const Panel& panel, const Inputs* x, int64_t columns, Sums* totals,
                              Lookahead& ahead) {
    constexpr int steps = kBlock / kTerms;
    Floats sums[Tokens][kStrips] = {};
    for (int64_t b = 0; b < columns / kBlock; ++b) {
      const char* next = reinterpret_cast<const char*>(x + 2 * kTokens) + 128 * b;
      __builtin_prefetch(next), __builtin_prefetch(next + 64);
      Ints dots[Tokens][kStrips];
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int s = 0; s < kStrips; ++s) dots[t][s] = Ints{} + x[t].offsets[b];
      UNROLL for (int k = 0; k < steps; ++k) {
        if (k % 2 == 0) ahead.step(2);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const Ints input = Ints{} + load<int32_t>(x[t].codes + b * kBlock + k * kTerms);
          UNROLL for (int s = 0; s < kStrips; ++s)
            dots[t][s] = dot(dots[t][s], panel.terms[b * steps + k][s], input);
        }
      }
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int s = 0; s < kStrips; ++s)
          sums[t][s] += to_floats(dots[t][s]) * x[t].scales[b];
    }
    UNROLL for (int t = 0; t < Tokens; ++t)
      UNROLL for (int s = 0; s < kStrips; ++s) totals[t][s] += sums[t][s] * panel.scales[s];
  }

 private:
  static INLINE Ints dot(Ints sum, Words w, Ints x) {
#if USE_AVX512
    return (Ints)_mm512_dpbusd_epi32((Raw)sum, (Raw)w, (Raw)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((Raw)sum, (Raw)w, (Raw)x);
#endif
  }

  static INLINE Floats inverse(Floats x) { return x > 0x1p-118f ? 1 / x : Floats{}; }

  // Combines all the lanes, into each of them.
  template <class Combine>
  static INLINE Ints across(Ints x, Combine combine) {
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2)
      x = combine(x, (Ints)permute((Floats)x, lane_numbers() ^ distance));
    return x;
  }

  // A bound on each row's weights.
  template <class Codes>
  static INLINE Floats largest(const Strip& strip, Codes codes) {
    Floats most = {};
    for (int64_t group = 0; group < strip.groups(); ++group) {
      const Floats code = largest_code(strip, group, codes);
      most = larger(most, strip.scaled ? code * magnitude((Floats)strip.scales[group]) : code);
    }
    return most;
  }

  template <class Codes>
  static INLINE Floats largest_code(const Strip& strip, int64_t group, Codes) {
    const Floats zero = strip.has_zeros ? (Floats)strip.zeros[group] : Floats{};
    return larger(zero - float(Codes::kLeast), float(Codes::kMost) - zero);
  }

  static INLINE Floats largest_code(const Strip& strip, int64_t group, Fp8) {
    const int64_t end = least(strip.count, (group + 1) << strip.shift);
    Bytes most = {};
    for (int64_t i = group << strip.shift; i < end; ++i)
      most = larger(most, (Bytes)strip.words[i] & 0x7F);
    Floats values[4];
    Fp8::floats((Words)most, values);
    return larger(larger(values[0], values[1]), larger(values[2], values[3]));
  }
};
