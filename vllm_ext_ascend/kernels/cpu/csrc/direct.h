// A strip's codes go from memory through registers into the sums of a few tokens at a time. No
// weight is rounded: a block's products are added first, and scaled afterwards.
#pragma once

#include "strip.h"
#include "terms.h"

template <class Codes, class Terms>
struct Direct {
  using Sum = typename Terms::Sum;
  static constexpr int kTerms = Terms::kTerms, kParts = Codes::kCodes / kTerms, kMostTokens = 4;
  static constexpr int kWordBytes = kVectors * kVector, kLines = ceil_div(kWordBytes, 64);
  static constexpr int64_t kAhead = 3072;  // Bytes of codes to prefetch.

  // A token's inputs are blocks, each a header and its words. None spans two groups.
  static int64_t block(const Layout& w) {
    return least(Terms::block(w), int64_t{1} << w.group_shift());
  }
  static int64_t token_bytes(const Layout& w) {
    return ceil_div(w.columns, block(w)) * sizeof(BlockHeader) + padded_columns(w) * 4 / kTerms;
  }

  static void pack(const Job& job, int64_t token) {
    const Layout w = job.w;
    const char* x = job.tokens[token].x;
    const int64_t width = block(w), columns = padded_columns(w);
    char* to = job.packed + token * token_bytes(w);
    double squared_steps = 0;
    Ints most = {};
    for (int64_t start = 0; start < columns; start += width) {
      const int64_t count = least(width, columns - start);
      Floats values[128 / kLanes];
      for (int i = 0; i < count / kLanes; ++i) {
        values[i] = load_floats(x, w.dtype, start + i * kLanes, w.columns);
        if (Terms::kMayBeCoarse) most = larger(most, (Ints)magnitude(values[i]));
      }
      const BlockHeader header = Terms::pack(values, count / kLanes, to + sizeof(BlockHeader));
      store(to, header);
      to += sizeof(BlockHeader) + count * 4 / kTerms;
      squared_steps += double{header.step} * header.step * count;
    }
    if constexpr (Terms::kMayBeCoarse)
      job.tokens[token].again =
          Terms::coarse(w, x, squared_steps / columns, across(most, larger<Ints>));
  }

  static void run(const Job& job, int64_t row, int64_t first, int64_t end) {
    const Strip strip(job.w, row, job.spare_strips);
    // Later passes find their codes in the cache, so each fetches a share of the next strip's.
    const int64_t passes = ceil_div(end - first, kMostTokens), bytes = StripBytes(job.w).codes;
    const int64_t stride = ceil_div(kWordBytes / kLines, passes);
    const char* next = passes == 1 && job.w.in_strips ? strip.codes + kAhead : strip.next;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t tokens = ceil_div(end - first, passes - pass);
      multiply(job, strip, row, first, tokens, {next + bytes * pass / passes, stride});
      first += tokens;
    }
  }

  static constexpr Method kMethod = {kStripRows, token_bytes, pack, run};

 private:
  template <int Tokens = kMostTokens>
  static __attribute__((noinline)) void multiply(const Job& job, const Strip strip, int64_t row,
                                                 int64_t token, int64_t tokens, Lookahead ahead) {
    if constexpr (Tokens > 1)
      if (tokens < Tokens) return multiply<Tokens - 1>(job, strip, row, token, tokens, ahead);
    // An instruction that adds takes several cycles, so a few tokens need several sums each.
    constexpr int chains = Terms::kSlowSums && Tokens * kVectors <= 4 ? 8 / (Tokens * kVectors) : 1;
    const int64_t width = block(job.w), columns = padded_columns(job.w);
    const int64_t stride = token_bytes(job.w);
    const int shift = job.w.group_shift();
    const char *x = job.packed + token * stride, *codes = strip.codes;
    Sums totals[Tokens] = {};
    // They are needed once a block, and must leave the registers to the sums.
    if (Tokens > 2) asm("" ::"r"(totals) : "memory");
    for (int64_t start = 0; start < columns; start += width) {
      const char* headers = x;
      const auto header = [&](int t) INLINED -> const BlockHeader& {
        return *reinterpret_cast<const BlockHeader*>(headers + t * stride);
      };
      Sum sums[Tokens][kVectors][chains] = {};
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v][0] = Terms::start(header(t));
      x += sizeof(BlockHeader);
      const char* end = x + least(width, columns - start) * 4 / kTerms;
      do {
        UNROLL for (int i = 0; i < kStripColumns / Codes::kCodes; ++i, codes += kWordBytes) {
          UNROLL for (int line = 0; line < kLines; ++line) ahead.step();
          UNROLL for (int j = 0; j < kParts; ++j, x += 4) {
            Words parts[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v)
              parts[v] = Terms::part(load<Words>(codes + v * kVector), j);
            UNROLL for (int t = 0; t < Tokens; ++t) {
              const Words input = Words{} + load<uint32_t>(x + t * stride);
              UNROLL for (int v = 0; v < kVectors; ++v) {
                Sum& sum = sums[t][v][(i * kParts + j) % chains];
                sum = Terms::dot(sum, parts[v], input);
              }
            }
          }
        }
        // Or the compiler would work these out anew after each block.
        asm("" : "+r"(x), "+r"(codes), "+r"(ahead.next));
      } while (x < end);
      Sums scales, dots[Tokens];
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          UNROLL for (int c = 1; c < chains; ++c) sums[t][v][0] += sums[t][v][c];
          dots[t][v] = Terms::floats(sums[t][v][0]);
        }
      }
      if (Codes::kFlips && strip.zeros) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats zero = strip.zero(start >> shift, v);
          UNROLL for (int t = 0; t < Tokens; ++t) dots[t][v] -= zero * header(t).sum;
        }
      }
      strip.load_scales(start >> shift, scales);
      UNROLL for (int t = 0; t < Tokens; ++t)
        UNROLL for (int v = 0; v < kVectors; ++v)
          totals[t][v] += dots[t][v] * header(t).step * scales[v];
      if (Tokens > 2) asm("" ::"r"(totals) : "memory");
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      Sums copy;
      UNROLL for (int v = 0; v < kVectors; ++v) copy[v] = totals[t][v];
      write_sums(job, row, token + t, copy);
    }
  }
};
