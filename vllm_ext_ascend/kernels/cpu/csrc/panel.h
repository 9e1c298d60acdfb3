// For many tokens: a panel of weights is decoded into the first-level cache once, with a row in
// each lane, and meets every token there. Tiles say how a panel and the inputs are held.
#pragma once

#include <type_traits>

#include "strip.h"

#if USE_AVX512 || defined(__aarch64__)
constexpr int kStrips = 4;  // With 32 registers.
#else
constexpr int kStrips = 2;
#endif
// Panels are filled to a multiple of this many columns.
constexpr int64_t kPadding = 32;
using Sums = Floats[kStrips];

// Weights and inputs in float32, or in BF16 as a dense layer holds them. Sums are float32.
template <class Math>
struct FloatTiles {
  static constexpr int kTerms = Math::kTerms, kDepth = 128 * kTerms, kTokens = 6;
  struct Inputs {
    uint32_t terms[kDepth / kTerms];
  };
  struct Panel {
    Words terms[kDepth / kTerms][kStrips];
  };

  static void pack(const Weight& w, const char* x, int64_t start, Inputs& to) {
    for (int i = 0; i < kDepth / kTerms; i += kLanes) {
      const int64_t column = start + i * kTerms;
      if constexpr (kTerms == 1) store(to.terms + i, load_floats(x, w.dtype, column, w.columns));
      else store(to.terms + i, load_some<Words>(x + 2 * column, 2 * (w.columns - column)));
    }
  }

  template <class Codes>
  static INLINE void decode(const Strip& strip, Panel& panel, int s) {
    constexpr int parts = Codes::kCodes / kTerms;
    constexpr bool fp8 = std::is_same_v<Codes, Fp8>;
    if constexpr (kTerms == 2 && std::is_base_of_v<ByteCodes, Codes>) {
      if (!strip.scaled && !strip.has_zeros) {
        for (int64_t i = 0; i < strip.count; ++i) {
          Words pairs[parts];
          Codes::pairs(strip.words[i], pairs);
          UNROLL for (int j = 0; j < parts; ++j) panel.terms[i * parts + j][s] = pairs[j];
        }
        return;
      }
    }
    const Floats factor = splat(fp8 ? 1 / Codes::kUnit : 1);
    strip.decode<Codes>(factor, [&](int64_t i, const Floats* values, Floats scale) INLINED {
      UNROLL for (int j = 0; j < parts; ++j) {
        Words& to = panel.terms[i * parts + j][s];
        if constexpr (kTerms == 1) to = (Words)(values[j] * scale);
#if USE_BF16
        else to = round_to_pairs(values[2 * j] * scale, values[2 * j + 1] * scale);
#endif
      }
    });
  }

  template <int Tokens>
  static INLINE void multiply(const Panel& panel, const Inputs* x, int64_t columns, Sums* totals,
                              Lookahead& ahead) {
    Floats sums[Tokens][kStrips] = {};
    for (int64_t k = 0; k < columns / kTerms; ++k) {
      ahead.step();
      __builtin_prefetch(x[kTokens].terms + k * kTokens);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Words input = Words{} + x[t].terms[k];
        UNROLL for (int s = 0; s < kStrips; ++s)
          sums[t][s] = Math::dot(sums[t][s], panel.terms[k][s], input);
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t)
      UNROLL for (int s = 0; s < kStrips; ++s) totals[t][s] += sums[t][s];
  }
};

template <class Tiles, int Tokens = Tiles::kTokens>
__attribute__((noinline)) void multiply_tile(const typename Tiles::Panel& panel,
                                             const typename Tiles::Inputs* x, int64_t tokens,
                                             int64_t columns, Sums* totals, Lookahead& ahead) {
  if constexpr (Tokens > 1)
    if (tokens < Tokens)
      return multiply_tile<Tiles, Tokens - 1>(panel, x, tokens, columns, totals, ahead);
  Lookahead local = ahead;
  Tiles::template multiply<Tokens>(panel, x, columns, totals, local);
  ahead = local;
}

template <class Tiles>
struct Panels {
  using Inputs = typename Tiles::Inputs;
  static constexpr int kDepth = Tiles::kDepth, kRows = kStrips * kLanes;

  static int64_t token_bytes(const Layout& w) {
    return ceil_div(w.columns, kDepth) * sizeof(Inputs);
  }

  // All the tokens' inputs for one panel lie together.
  static void pack(const Job& job, int64_t token) {
    Inputs* to = reinterpret_cast<Inputs*>(job.packed) + token;
    for (int64_t start = 0; start < job.w.columns; start += kDepth, to += job.count)
      Tiles::pack(job.w, job.tokens[token].x, start, *to);
  }

  static void run(const Job& job, int64_t row, int64_t first, int64_t end) {
    const Weight w = job.w;
    const int64_t tokens = end - first, tiles = ceil_div(tokens, Tiles::kTokens);
    typename Tiles::Panel panel;
    Sums totals[kJobTokens];
    std::memset(totals, 0, tokens * sizeof(Sums));
    const Inputs* x = reinterpret_cast<const Inputs*>(job.packed) + first;
    const int64_t step_bytes = kRows * Tiles::kTerms * w.row_bytes() / w.columns;
    for (int64_t start = 0; start < w.columns; start += kDepth, x += job.count) {
      const int64_t columns = least(kDepth, ceil_div(w.columns - start, kPadding) * kPadding);
      const int64_t done = kRows * start, shift = w.group_shift();
      for (int s = 0; s < kStrips; ++s) {
        // Strips wholly past the end repeat the first, and their sums are dropped.
        const Strip strip(w, row + s * kLanes < w.rows ? row + s * kLanes : row, start, columns);
        const int64_t next = (row + kRows) * w.groups + ((done + s * kLanes * columns) >> shift);
        for (int64_t i = 0; i <= kLanes * columns >> shift; i += 16) w.prefetch_group(next + i);
        with_codes(w.kind, [&](auto codes) INLINED {
          Tiles::template decode<decltype(codes)>(strip, panel, s);
        });
      }
      const char* next = w.codes + (row + kRows) * w.row_bytes();
      Lookahead ahead{next + (w.nibbles() ? done / 2 : done), ceil_div(step_bytes, tiles)};
      for (int64_t t = 0, left = tiles; left; --left) {
        const int64_t count = left > 2 ? Tiles::kTokens : (tokens - t + left - 1) >> (left - 1);
        multiply_tile<Tiles>(panel, x + t, count, columns, totals + t, ahead);
        t += count;
      }
    }
    Sums scale, bias;
    for (int s = 0; s < kStrips; ++s) {
      scale[s] = w.groups > 1 ? splat(1) : w.load_scales(row + s * kLanes, w.rows);
      if (w.kind == kFp8) scale[s] *= Fp8::kUnit;
      bias[s] = job.load_bias(row + s * kLanes);
    }
    for (int64_t t = 0; t < tokens; ++t) {
      char* out = job.tokens[first + t].out;
      for (int s = 0; s < kStrips; ++s)
        store_floats(out, w.dtype, row + s * kLanes, w.rows, totals[t][s] * scale[s] + bias[s]);
    }
  }

  static constexpr Method kMethod = {kRows, token_bytes, pack, run};
};
