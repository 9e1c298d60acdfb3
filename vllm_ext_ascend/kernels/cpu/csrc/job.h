// One weight, the tokens that it multiplies, and the ways to multiply.
#pragma once

#include "codes.h"

enum CodeType : int64_t { kInt4, kInt8, kFp4, kFp8, kDense };

// What the layers of one kernel share. library.py has the same fields.
struct Layout {
  CodeType kind;
  int64_t rows, columns, groups;
  Dtype dtype, scale_dtype;
  int64_t rotation;  // The width of its blocks, or 0.
  int64_t zero_points, in_strips;

  int bits() const { return kind == kDense ? 16 : kind == kInt4 || kind == kFp4 ? 4 : 8; }
  int64_t row_bytes() const { return columns * bits() / 8; }
  // Shifting a column by this gives its group.
  int group_shift() const { return groups == 1 ? 31 : __builtin_ctzll(columns / groups); }
};

template <class Use>
INLINE auto with_codes(const Layout& w, Use use) {
  if (w.kind == kInt4) return use(Int4{});
  if (w.kind == kInt8) return use(Int8{});
  if (w.kind == kFp4) return use(Fp4{});
  if (w.kind == kFp8) return use(Fp8{});
  return w.dtype == kFloat16 ? use(Dense<kFloat16>{}) : use(Dense<kBFloat16>{});
}

// Its functions read a weight that is stored by rows.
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
  // Set by a method whose result for this token is not exact enough. It is multiplied again.
  bool again = false;
};

struct Job;
constexpr int64_t kJobTokens = 516;

// pack() lays out a token's inputs in `job.packed`, which has token_bytes() for each token. run()
// then computes `rows` outputs from `row` on, for tokens `first` to `end`.
struct Method {
  int64_t rows;
  int64_t (*token_bytes)(const Layout&);
  void (*pack)(const Job& job, int64_t token);
  void (*run)(const Job& job, int64_t row, int64_t first, int64_t end);
};

struct Job {
  Weight w;
  const char* bias;
  Token* tokens;
  int64_t count;
  const Method* method;
  char* packed;
  char* spare_strips;  // One for each thread, if the weight is not in strips.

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
