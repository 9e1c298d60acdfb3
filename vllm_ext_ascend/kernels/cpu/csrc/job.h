// One weight in its stored layout, the tokens that it multiplies, and the ways to multiply.
#pragma once

#include "codes.h"

enum Kind : int64_t { kInt4, kInt8, kFp8 };

// What the layers of one kernel share. library.py has the same fields.
struct Layout {
  Kind kind;
  int64_t rows, columns, groups;
  Dtype dtype, scale_dtype;

  int64_t row_bytes() const { return kind == kInt4 ? columns / 2 : columns; }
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
  void prefetch_groups(int64_t index, int64_t count) const {
    const int64_t size = size_of(scale_dtype);
    for (int64_t i = 0; i < count * size; i += 64) __builtin_prefetch(scales + index * size + i);
    for (int64_t i = 0; zeros && i < count; i += 64) __builtin_prefetch(zeros + index + i);
  }
};

struct Token {
  const char* x;
  char* out;
};

struct Job;

// pack() lays out one token's input in `job.packed`, which has token_bytes() for each token. run()
// then computes `rows` outputs from `row` on, for tokens `first` to `end`.
struct Method {
  int64_t rows;
  int64_t (*token_bytes)(const Layout&);
  void (*pack)(const Job& job, int64_t token);
  void (*run)(const Job& job, int64_t row, int64_t first, int64_t end);
};

constexpr int64_t kJobTokens = 516;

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
