// One weight in its stored layout, the tokens that it multiplies, and the ways to multiply.
#pragma once

#include "codes.h"

enum CodeType : int64_t { kInt4, kInt8, kFp4, kFp8 };

template <class Use>
INLINE auto with_codes(CodeType kind, Use use) {
  if (kind == kInt4) return use(Int4{});
  return kind == kInt8 ? use(Int8{}) : kind == kFp4 ? use(Fp4{}) : use(Fp8{});
}

// What the layers of one kernel share. library.py has the same fields.
struct Layout {
  CodeType kind;
  int64_t rows, columns, groups;
  Dtype dtype, scale_dtype;
  int64_t rotation;  // The width of its blocks, or 0.

  bool nibbles() const { return kind == kInt4 || kind == kFp4; }
  int64_t row_bytes() const { return nibbles() ? columns / 2 : columns; }
  // Shifting a column by this gives its group.
  int group_shift() const { return groups == 1 ? 31 : __builtin_ctzll(columns / groups); }
};

struct Weight : Layout {
  const char *codes, *scales, *zeros;

  INLINE Floats load_scales(int64_t index, int64_t end) const {
    return load_floats(scales, scale_dtype, index, end);
  }
  INLINE Floats load_zeros(int64_t index, int64_t end) const {
    return to_floats(widen(load_some<LaneBytes>(zeros + index, end - index)));
  }
  // Lane i gets scale `index + picks[i]`.
  INLINE Floats pick_scales(int64_t index, int64_t end, Ints picks) const {
#if USE_AVX512
    if (__builtin_expect(scale_dtype == kBFloat16, 1)) {
      const auto halves = load_some<HalfRaw>(scales + 2 * index, 2 * (end - index));
      const Raw upper = (Raw)(picks << 16), all = _mm512_castsi256_si512(halves);
      return (Floats)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, upper, all);
    }
#elif USE_AVX2
    if (scale_dtype != kFloat32) {
      const auto halves = (HalfRaw)load_some<LaneHalves>(scales + 2 * index, 2 * (end - index));
      if (scale_dtype == kFloat16) return permute(from_float16((LaneHalves)halves), picks);
      const Ints upper = picks * 0x02020000 + 0x01008080;
      return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), (Raw)upper);
    }
#endif
    return permute(load_scales(index, end), picks);
  }
  INLINE void prefetch_group(int64_t index) const {
    __builtin_prefetch(scales + index * size_of(scale_dtype));
    if (zeros) __builtin_prefetch(zeros + index);
  }
};

struct Token {
  const char* x;
  char* out;
};

struct Job;
constexpr int64_t kJobTokens = 516;

// pack() lays out a block of tokens' inputs in `job.packed`, which has token_bytes() for each token
// of each block. run() then computes `rows` outputs from `row` on, for tokens `first` to `end`.
// Both start at a block's first token.
struct Method {
  int64_t rows;
  int64_t (*token_bytes)(const Layout&);
  void (*pack)(const Job& job, int64_t token);
  void (*run)(const Job& job, int64_t row, int64_t first, int64_t end);
  int64_t block = 1, job_tokens = kJobTokens;

  int64_t whole_blocks(int64_t tokens) const { return ceil_div(tokens, block) * block; }
};

struct Job {
  Weight w;
  const char* bias;
  const Token* tokens;
  int64_t count;
  const Method* method;
  char* packed;

  INLINE Floats load_bias(int64_t row) const {
    return bias ? load_floats(bias, w.dtype, row, w.rows) : Floats{};
  }
};

// Brings the next rows' codes into the cache, a little with each step of a matmul.
struct Lookahead {
  const char* next;
  int64_t stride;

  INLINE void step(int steps = 1) {
    __builtin_prefetch(next);
    next += steps * stride;
  }
};

// An arithmetic adds to each lane the products of kTerms inputs and weights.
struct Fp32Math {
  static constexpr int kTerms = 1;
  static INLINE Floats dot(Floats sum, Words w, Words x) { return sum + (Floats)w * (Floats)x; }
};

#if USE_BF16
struct Bf16Math {
  static constexpr int kTerms = 2;
  static INLINE Floats dot(Floats sum, Words w, Words x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
  }
};
#endif
