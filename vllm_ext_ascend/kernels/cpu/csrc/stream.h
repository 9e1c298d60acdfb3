// For a few tokens: codes go from memory through registers into the sums. Lanes run along a row,
// so a lane's word lies within one group, and its sum is scaled once. No weight is rounded.
#pragma once

#include <vector>

#include "job.h"

template <class Codes, class Math>
struct Stream {
  static constexpr int kCodes = Codes::kCodes, kParts = kCodes / Math::kTerms;
  static constexpr int kColumns = kLanes * kCodes, kRows = 16, kMostTokens = kLanes == 16 ? 4 : 3;
  static constexpr int64_t kAhead = 4096;

  // The inputs that meet one vector of codes. `offset` is what a zero point of 1 adds.
  struct Block {
    Words parts[kParts];
    Floats offset;
  };

  static int64_t blocks(const Layout& w) { return ceil_div(w.columns, kColumns); }
  static int64_t token_bytes(const Layout& w) { return blocks(w) * sizeof(Block); }

  static void pack(const Job& job, int64_t token) {
    const Weight& w = job.w;
    Block* to = reinterpret_cast<Block*>(job.packed) + token * blocks(w);
    for (int64_t start = 0; start < w.columns; start += kColumns, ++to) {
      Floats x[kCodes], sum = {};
      UNROLL for (int j = 0; j < kCodes; ++j)
        x[j] = load_floats(job.tokens[token].x, w.dtype, start + j * kLanes, w.columns);
      deal(x);
      UNROLL for (int j = 0; j < kCodes; ++j) sum += x[j];
      to->offset = sum * (-1 / Codes::kUnit);
      UNROLL for (int j = 0; j < kParts; ++j) {
        if constexpr (Math::kTerms == 1) to->parts[j] = (Words)x[j];
#if USE_BF16
        else to->parts[j] = pair_up(x[Codes::first(j)], x[Codes::second(j)]);
#endif
      }
    }
  }

  static void run(const Job& job, int64_t row, int64_t first, int64_t end) {
    const Weight& w = job.w;
    const int64_t rows = least(kRows, w.rows - row), count = rows * w.groups;
    const int64_t start = row * w.groups, padded = (ceil_div(count, kLanes) + 1) * kLanes;
    static thread_local std::vector<float> widened;
    if (int64_t(widened.size()) < 2 * padded) widened.resize(2 * padded);
    float *scales = widened.data(), *zeros = w.zeros ? scales + padded : nullptr;
    for (int64_t i = 0; i < padded; i += kLanes) {
      store(scales + i, w.load_scales(start + i, start + count) * Codes::kUnit);
      if (zeros) store(zeros + i, w.load_zeros(start + i, start + count));
    }
    for (int64_t passes = ceil_div(end - first, kMostTokens); passes; --passes) {
      const int64_t tokens = ceil_div(end - first, passes);
      multiply(job, row, rows, first, tokens, scales, zeros);
      first += tokens;
    }
  }

  static constexpr Method kMethod = {kRows, token_bytes, pack, run};

 private:
  // Deals consecutive elements out, so that vector j has element j of each word.
  static INLINE void deal(Floats (&x)[kCodes]) {
    const Ints even = lane_numbers() * 2 & (kLanes - 1), lower = lane_numbers() < kLanes / 2;
    UNROLL for (int round = 1; round < kCodes; round *= 2) {
      Floats dealt[kCodes];
      UNROLL for (int j = 0; j < kCodes; ++j) {
        const int from = 2 * j % kCodes, odd = 2 * j / kCodes;
        dealt[j] = lower ? permute(x[from], even + odd) : permute(x[from + 1], even + odd);
      }
      UNROLL for (int j = 0; j < kCodes; ++j) x[j] = dealt[j];
    }
  }

  static INLINE void decode(Words codes, Words (&to)[kParts]) {
    if constexpr (Math::kTerms == 2) {
      Codes::pairs(codes, to);
    } else {
      Floats values[kCodes];
      Codes::floats(codes, values);
      UNROLL for (int j = 0; j < kCodes; ++j) to[j] = (Words)values[j];
    }
  }

  template <int Tokens = kMostTokens>
  static void multiply(const Job& job, int64_t row, int64_t rows, int64_t token, int64_t tokens,
                       const float* scales, const float* zeros) {
    if constexpr (Tokens > 1)
      if (tokens < Tokens) return multiply<Tokens - 1>(job, row, rows, token, tokens, scales, zeros);
    const Weight w = job.w;
    const int64_t bytes = w.row_bytes(), stride = blocks(w);
    const int shift = w.group_shift();
    const Block* inputs = reinterpret_cast<const Block*>(job.packed) + token * stride;
    // Lanes past the end of a row must not take the next row's scale, which may be infinite.
    const Ints lane_column = lane_numbers() * kCodes, groups = lane_column >> shift;
    const Ints last_groups = lane_column < int(w.columns % kColumns) ? groups : Ints{};
    Words totals[Tokens][kRows];
    for (int64_t r = 0; r < kRows; ++r) {
      Floats sums[Tokens] = {};
      const char* codes = w.codes + (row + r) * bytes;
      const auto add = [&](int64_t block, Words words, Ints lane_groups) INLINED {
        __builtin_prefetch(codes + block * kVector + kAhead);
        const int64_t group = r * w.groups + (block * kColumns >> shift);
        Floats partial[Tokens] = {};
        if (zeros) {
          const Floats zero = permute(load<Floats>(zeros + group), lane_groups);
          UNROLL for (int t = 0; t < Tokens; ++t)
            partial[t] = zero * inputs[t * stride + block].offset;
        }
        Words parts[kParts];
        decode(words, parts);
        UNROLL for (int j = 0; j < kParts; ++j)
          UNROLL for (int t = 0; t < Tokens; ++t)
            partial[t] = Math::dot(partial[t], parts[j], inputs[t * stride + block].parts[j]);
        const Floats scale = permute(load<Floats>(scales + group), lane_groups);
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t] += partial[t] * scale;
      };
      if (r < rows) {
        w.prefetch_groups((row + r + kRows) * w.groups, w.groups);
        const int64_t whole = bytes / kVector, rest = bytes % kVector;
        for (int64_t b = 0; b < whole; ++b) add(b, load<Words>(codes + b * kVector), groups);
        if (rest) add(whole, load_some<Words>(codes + whole * kVector, rest), last_groups);
      }
      UNROLL for (int t = 0; t < Tokens; ++t) totals[t][r] = (Words)sums[t];
    }
    for (int t = 0; t < Tokens; ++t) finish(job, row, token + t, totals[t]);
  }

  // Adds up the lanes of each row's total.
  static __attribute__((noinline)) void finish(const Job& job, int64_t row, int64_t token,
                                               const Words* totals) {
    for (int r = 0; r < kRows; r += kLanes) {
      Words square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = totals[r + i];
      transpose(square);
      Floats sum = job.load_bias(row + r);
      UNROLL for (int i = 0; i < kLanes; i += 2) sum += (Floats)square[i] + (Floats)square[i + 1];
      store_floats(job.tokens[token].out, job.w.dtype, row + r, job.w.rows, sum);
    }
  }
};
