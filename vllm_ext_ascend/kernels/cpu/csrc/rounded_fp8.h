// Tiles that take FP8 to VNNI. Its codes are no integers, so they are rounded to int8, with a scale
// for each row of a panel.
#pragma once

#include "panel.h"
#include "terms.h"

struct RoundedFp8Tiles {
  using Terms = Int8Terms<Int8>;
  static constexpr int kTerms = 4, kDepth = 256, kTokens = 3, kBlock = 32;
  struct Inputs {
    char codes[kDepth];
    BlockHeader headers[kDepth / kBlock];
  };
  struct Panel {
    Words terms[kDepth / kTerms][kVectors];
    Sums scales;
  };

  template <class>
  static void pack(const Layout& w, const char* x, int64_t start, Inputs& to) {
    for (int column = 0; column < kDepth; column += kBlock) {
      Floats values[kBlock / kLanes];
      UNROLL for (int i = 0; i < kBlock / kLanes; ++i)
        values[i] = load_floats(x, w.dtype, start + column + i * kLanes, w.columns);
      to.headers[column / kBlock] = Terms::pack(values, kBlock / kLanes, to.codes + column);
    }
  }

  template <class>
  static INLINE float decode(const Layout& w, const Strip& strip, int64_t start, int64_t columns,
                             Panel& panel) {
    Sums most = {}, factors;
    const auto bound = [&](int64_t, int v, const Floats* values, Floats scale) INLINED {
      UNROLL for (int j = 0; j < 4; ++j) most[v] = larger(most[v], magnitude(values[j] * scale));
    };
    strip.decode<Fp8>(w, start, columns, bound);
    UNROLL for (int v = 0; v < kVectors; ++v)
      factors[v] = inverse(panel.scales[v] = most[v] * (1.0f / 127));
    const auto round = [&](int64_t i, int v, const Floats* values, Floats scale) INLINED {
      // Adding 2^23 rounds a float, and leaves the integer in its lowest bits.
      Words bytes[4];
      UNROLL for (int j = 0; j < 4; ++j)
        bytes[j] = (Words)(values[j] * (scale * factors[v]) + (0x1p23f + Int8::kBias));
      panel.terms[i][v] = (bytes[0] & 0xFF) | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
    };
    strip.decode<Fp8>(w, start, columns, round);
    return 1;
  }

  template <int Tokens>
  static INLINE void tile(const Panel& panel, const Inputs* x, int64_t columns, Sums* totals,
                          Lookahead& ahead) {
    constexpr int steps = kBlock / kTerms;
    Floats sums[Tokens][kVectors] = {};
    for (int64_t b = 0; b < columns / kBlock; ++b) {
      const char* next = reinterpret_cast<const char*>(x + 2 * kTokens) + 128 * b;
      __builtin_prefetch(next), __builtin_prefetch(next + 64);
      Ints dots[Tokens][kVectors];
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v] = Terms::start(x[t].headers[b]);
      UNROLL for (int k = 0; k < steps; ++k) {
        if (k % 2 == 0) ahead.step(2);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const Words input = Words{} + load<uint32_t>(x[t].codes + b * kBlock + k * kTerms);
          UNROLL for (int v = 0; v < kVectors; ++v)
            dots[t][v] = Terms::dot(dots[t][v], panel.terms[b * steps + k][v], input);
        }
      }
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kVectors; ++v)
          sums[t][v] += to_floats(dots[t][v]) * x[t].headers[b].step;
    }
    UNROLL for (int t = 0; t < Tokens; ++t)
      UNROLL for (int v = 0; v < kVectors; ++v) totals[t][v] += sums[t][v] * panel.scales[v];
  }

  static constexpr auto multiply = multiply_tiles<RoundedFp8Tiles>;
};
