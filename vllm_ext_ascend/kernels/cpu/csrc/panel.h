// For many tokens: a strip is decoded into the first-level cache, a panel at a time, and meets every
// token there. Tiles say how a panel and the inputs are held, and multiply them.
#pragma once

#include "strip.h"

// A panel's last columns are zeros up to a multiple of this many.
constexpr int64_t kPadding = 64;
// A tile may read the inputs, and write the sums, of this many tokens past the last.
constexpr int64_t kSurplusTokens = 16;

template <class Tiles, int Tokens = Tiles::kTokens>
__attribute__((noinline)) void multiply_tile(const typename Tiles::Panel& panel,
                                             const typename Tiles::Inputs* x, int64_t tokens,
                                             int64_t columns, Sums* totals, Lookahead& ahead) {
  if constexpr (Tokens > 1)
    if (tokens < Tokens)
      return multiply_tile<Tiles, Tokens - 1>(panel, x, tokens, columns, totals, ahead);
  Lookahead local = ahead;
  Tiles::template tile<Tokens>(panel, x, columns, totals, local);
  ahead = local;
}

// Takes the tokens in tiles of registers. `ahead` has the bytes to fetch for each step of them all.
template <class Tiles>
void multiply_tiles(const typename Tiles::Panel& panel, const typename Tiles::Inputs* x,
                    int64_t tokens, int64_t columns, Sums* totals, Lookahead ahead) {
  const int64_t tiles = ceil_div(tokens, Tiles::kTokens);
  ahead.stride = ceil_div(ahead.stride, tiles);
  for (int64_t t = 0, left = tiles; left; --left) {
    const int64_t count = left > 2 ? Tiles::kTokens : (tokens - t + left - 1) >> (left - 1);
    multiply_tile<Tiles>(panel, x + t, count, columns, totals + t, ahead);
    t += count;
  }
}

// Weights and inputs in float32, or in BF16 as a dense layer holds them. Sums are float32.
template <class Math>
struct FloatTiles {
  static constexpr int kTerms = Math::kTerms, kDepth = 128 * kTerms, kTokens = 6;
  struct Inputs {
    uint32_t terms[kDepth / kTerms];
  };
  struct Panel {
    Words terms[kDepth / kTerms][kVectors];
  };

  template <class Codes>
  static void pack(const Layout& w, const char* x, int64_t start, Inputs& to) {
    for (int i = 0; i < kDepth / kTerms; i += kLanes) {
      const int64_t column = start + i * kTerms;
      if constexpr (kTerms == 1) store(to.terms + i, load_floats(x, w.dtype, column, w.columns));
      else store(to.terms + i, load_some<Words>(x + 2 * column, 2 * (w.columns - column)));
    }
  }

  // Returns the unit in which it has left the weights.
  template <class Codes>
  static INLINE float decode(const Layout& w, const Strip& strip, int64_t start, int64_t columns,
                             Panel& panel) {
    constexpr int parts = Codes::kCodes / kTerms;
    if constexpr (kTerms == 2 && std::is_base_of_v<ByteCodes, Codes>) {
      if (w.groups == 1 && !w.zero_points) {
        for (int64_t i = 0; i < columns / 4; ++i) {
          UNROLL for (int v = 0; v < kVectors; ++v) {
            Words pairs[parts];
            Codes::pairs(strip.word(start / 4 + i, v) ^ Codes::kFlips, pairs);
            UNROLL for (int j = 0; j < parts; ++j) panel.terms[i * parts + j][v] = pairs[j];
          }
        }
        return Codes::kUnit;
      }
    }
    const auto use = [&](int64_t i, int v, const Floats* values, Floats scale) INLINED {
      UNROLL for (int j = 0; j < parts; ++j) {
        Words& to = panel.terms[i * parts + j][v];
        if constexpr (kTerms == 1) to = (Words)(values[j] * scale);
#if USE_BF16
        else to = round_to_pairs(values[2 * j] * scale, values[2 * j + 1] * scale);
#endif
      }
    };
    strip.decode<Codes>(w, start, columns, use);
    return 1;
  }

  template <int Tokens>
  static INLINE void tile(const Panel& panel, const Inputs* x, int64_t columns, Sums* totals,
                          Lookahead& ahead) {
    Floats sums[Tokens][kVectors] = {};
    for (int64_t k = 0; k < columns / kTerms; ++k) {
      ahead.step();
      __builtin_prefetch(x[kTokens].terms + k * kTokens);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Words input = Words{} + x[t].terms[k];
        UNROLL for (int v = 0; v < kVectors; ++v)
          sums[t][v] = Math::dot(sums[t][v], panel.terms[k][v], input);
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t)
      UNROLL for (int v = 0; v < kVectors; ++v) totals[t][v] += sums[t][v];
  }

  static constexpr auto multiply = multiply_tiles<FloatTiles>;
};

template <class Codes, class Tiles>
struct Panels {
  using Inputs = typename Tiles::Inputs;
  static constexpr int kDepth = Tiles::kDepth;

  static int64_t token_bytes(const Layout& w) {
    return ceil_div(w.columns, kDepth) * sizeof(Inputs);
  }

  // All the tokens' inputs for one panel lie together.
  static void pack(const Job& job, int64_t token) {
    Inputs* to = reinterpret_cast<Inputs*>(job.packed) + token;
    for (int64_t start = 0; start < job.w.columns; start += kDepth, to += job.count)
      Tiles::template pack<Codes>(job.w, job.tokens[token].x, start, *to);
  }

  static void run(const Job& job, int64_t row, int64_t first, int64_t end) {
    const Layout w = job.w;
    const Strip strip(job.w, row, job.spare_strips);
    const int64_t tokens = end - first, column_bytes = kStripRows * w.bits() / 8;
    typename Tiles::Panel panel;
    Sums totals[kJobTokens + kSurplusTokens];
    std::memset(totals, 0, (tokens + kSurplusTokens) * sizeof(Sums));
    const Inputs* x = reinterpret_cast<const Inputs*>(job.packed) + first;
    float unit = 1;
    for (int64_t start = 0; start < w.columns; start += kDepth, x += job.count) {
      const int64_t columns = least(kDepth, padded_columns(w) - start);
      if (columns % kPadding) panel = {};
      unit = Tiles::template decode<Codes>(w, strip, start, columns, panel);
      const Lookahead ahead{strip.next + start * column_bytes, Tiles::kTerms * column_bytes};
      Tiles::multiply(panel, x, tokens, round_up(columns, kPadding), totals, ahead);
    }
    Sums scales;
    strip.load_scales(0, scales);
    for (int64_t t = 0; t < tokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v)
        totals[t][v] *= (w.groups > 1 ? splat(1) : scales[v]) * unit;
      write_sums(job, row, first + t, totals[t]);
    }
  }

  static constexpr Method kMethod = {kStripRows, token_bytes, pack, run};
};
