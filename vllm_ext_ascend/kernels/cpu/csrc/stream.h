// For a few tokens and a weight that is stored by rows: codes go from memory through registers
// into the sums. Lanes run along a row, so a lane's word lies within one group, and its sum is
// scaled once. No weight is rounded.
#pragma once

#include "job.h"

template <class Codes, class Math>
struct Stream {
  static constexpr int kCodes = Codes::kCodes, kParts = kCodes / Math::kTerms;
  static constexpr int kColumns = kLanes * kCodes, kRows = 16, kMostTokens = kLanes == 16 ? 4 : 3;
  static constexpr int64_t kAhead = 4096;  // Bytes of codes to prefetch.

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
      if constexpr (std::is_same_v<Codes, UnsortedFp8>) deal<2>(x), deal<2>(x + 2);
      else deal<kCodes>(x);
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
    // Later passes find their codes in the cache, so each fetches a share of the next rows'.
    const int64_t passes = ceil_div(end - first, kMostTokens), bytes = job.w.row_bytes();
    const int64_t distance = (passes > 1 ? kRows : 2) * bytes + kAhead;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t tokens = ceil_div(end - first, passes - pass);
      const char* next = job.w.codes + row * bytes + distance + kRows * bytes * pass / passes;
      multiply(job, row, first, tokens, {next, ceil_div(bytes, blocks(job.w) * passes)});
      first += tokens;
    }
  }

  static constexpr Method kMethod = {kRows, token_bytes, pack, run};

 private:
  // Deals consecutive elements out, so that vector j has element j of each word.
  template <int Count>
  static INLINE void deal(Floats* x) {
    const Ints even = lane_numbers() * 2 & (kLanes - 1), lower = lane_numbers() < kLanes / 2;
    UNROLL for (int round = 1; round < Count; round *= 2) {
      Floats dealt[Count];
      UNROLL for (int j = 0; j < Count; ++j) {
        const int from = 2 * j % Count, odd = 2 * j / Count;
        dealt[j] = lower ? permute(x[from], even + odd) : permute(x[from + 1], even + odd);
      }
      UNROLL for (int j = 0; j < Count; ++j) x[j] = dealt[j];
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

  // Branches on the layout take as long as the arithmetic, so common layouts have their own loops.
  template <int Tokens = kMostTokens>
  static void multiply(const Job& job, int64_t row, int64_t token, int64_t tokens,
                       Lookahead ahead) {
    if constexpr (Tokens > 1)
      if (tokens < Tokens) return multiply<Tokens - 1>(job, row, token, tokens, ahead);
    const Weight& w = job.w;
    const int64_t after = w.rows - row - kRows;
    Words totals[Tokens][kRows];
    if (after * w.row_bytes() < kVector || after * w.groups < kLanes)
      sweep<Tokens, kLastRows>(job, row, token, ahead, totals);
    else if (w.groups == 1 && !w.zeros) sweep<Tokens, kRowScales>(job, row, token, ahead, totals);
    else if (w.scale_dtype == kBFloat16 && !w.zeros)
      sweep<Tokens, kBf16Scales>(job, row, token, ahead, totals);
    else if (w.scale_dtype == kFloat32 && !w.zeros)
      sweep<Tokens, kFp32Scales>(job, row, token, ahead, totals);
    else sweep<Tokens, kAnyScales>(job, row, token, ahead, totals);
    for (int t = 0; t < Tokens; ++t) finish(job, row, token + t, totals[t]);
  }

  // Only kLastRows checks that its reads end within the weight.
  enum Loop { kLastRows, kAnyScales, kBf16Scales, kFp32Scales, kRowScales };

  // Reads run on into the next row, whose codes meet inputs of zero. Rows past the end repeat the
  // last one.
  template <int Tokens, Loop loop>
  static __attribute__((noinline)) void sweep(const Job& job, int64_t row, int64_t token,
                                              Lookahead ahead, Words (&totals)[Tokens][kRows]) {
    constexpr int rows = 2, lines = kVector == 64 ? 2 : 1;
    Weight w = job.w;
    if (loop == kBf16Scales) w.scale_dtype = kBFloat16;
    if (loop == kFp32Scales) w.scale_dtype = kFloat32;
    if (loop != kLastRows && loop != kAnyScales) w.zeros = nullptr;
    const int64_t bytes = w.row_bytes(), count = blocks(w);
    const int64_t all_bytes = w.rows * bytes, all_groups = w.rows * w.groups;
    const int shift = w.group_shift();
    const Block* inputs = reinterpret_cast<const Block*>(job.packed) + token * count;
    const Ints lane_groups = lane_numbers() * kCodes >> shift;
    for (int64_t first = 0; first < kRows; first += rows) {
      Floats sums[rows][Tokens] = {};
      int64_t at[rows], groups[rows];
      UNROLL for (int r = 0; r < rows; ++r) {
        const int64_t own = least(row + first + r, w.rows - 1);
        at[r] = own * bytes, groups[r] = own * w.groups;
      }
      for (int64_t i = 0; i < rows * w.groups; i += 32)
        w.prefetch_group(groups[0] + i + 2 * w.groups + (2 * kAhead >> shift) + 64);
      for (int64_t b = 0; b < count; ++b) {
        UNROLL for (int r = 0; r < rows; ++r) {
          const int64_t group = groups[r] + (b * kColumns >> shift), byte = at[r] + b * kVector;
          const int64_t end = loop == kLastRows ? all_groups : group + kLanes;
          if (r < lines) ahead.step(rows / lines);
          Floats partial[Tokens];
          // Adding to -0 changes nothing, so the first sum compiles to a product.
          UNROLL for (int t = 0; t < Tokens; ++t) partial[t] = -Floats{};
          if (w.zeros) {
            const Floats zero = permute(w.load_zeros(group, end), lane_groups);
            UNROLL for (int t = 0; t < Tokens; ++t) partial[t] = zero * inputs[t * count + b].offset;
          }
          Words parts[kParts];
          const int64_t left = loop == kLastRows ? all_bytes - byte : kVector;
          decode(load_some<Words>(w.codes + byte, left), parts);
          UNROLL for (int j = 0; j < kParts; ++j)
            UNROLL for (int t = 0; t < Tokens; ++t)
              partial[t] = Math::dot(partial[t], parts[j], inputs[t * count + b].parts[j]);
          const Floats scale =
              loop == kRowScales ? splat(1) : w.pick_scales(group, end, lane_groups);
          UNROLL for (int t = 0; t < Tokens; ++t) sums[r][t] += partial[t] * scale;
        }
      }
      UNROLL for (int r = 0; r < rows; ++r) {
        const float scale = loop == kRowScales ? w.load_scales(groups[r], all_groups)[0] : 1;
        UNROLL for (int t = 0; t < Tokens; ++t) totals[t][first + r] = (Words)(sums[r][t] * scale);
      }
    }
  }

  // Adds up the lanes of each row's total.
  static __attribute__((noinline)) void finish(const Job& job, int64_t row, int64_t token,
                                               const Words* totals) {
    for (int r = 0; r < kRows; r += kLanes) {
      Words square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = totals[r + i];
      transpose(square);
      Floats sum = {};
      UNROLL for (int i = 0; i < kLanes; i += 2) sum += (Floats)square[i] + (Floats)square[i + 1];
      sum = sum * Codes::kUnit + job.load_bias(row + r);
      store_floats(job.tokens[token].out, job.w.dtype, row + r, job.w.rows, sum);
    }
  }
};
