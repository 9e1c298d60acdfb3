// Dot products of a few rows with a few tokens, with the weights decoded in registers.
// pack() lays a token out in width() floats, and add() leaves eight partial sums for each pair.
#pragma once

#include <algorithm>

#include "decode.h"

// For any matrix: inputs in their own order, padded with zeros to whole groups.
struct GroupDot {
  static constexpr int64_t kMostTokens = 4;
  static constexpr int rows_at_once(int tokens) { return tokens <= 2 ? 4 : 2; }
  static INLINE int64_t width(int64_t columns) { return ceil_div(columns, kGroup) * kGroup; }

  template <class Real>
  static void pack(const Real* x, int64_t columns, float* to) {
    std::fill(std::copy_n(x, columns, to), to + width(columns), 0.0f);
  }

  template <class Matrix, int Rows, int Tokens>
  static INLINE void add(const Matrix& w, const int64_t (&rows)[Rows], const float* inputs,
                         Floats (&sums)[Rows][Tokens]) {
    const int64_t stride = width(w.columns), last = stride / kGroup - 1;
    const auto add_group = [&](int r, int64_t group, Group weights) __attribute__((always_inline)) {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const float* at = inputs + t * stride + group * kGroup;
        sums[r][t] += weights.low * load<Floats>(at);
        sums[r][t] += weights.high * load<Floats>(at + kLanes);
      }
    };
    for (int64_t group = 0; group < last; ++group) {
      w.prefetch(rows[0] + Rows, group * Rows);
      UNROLL for (int r = 0; r < Rows; ++r) add_group(r, group, w.decode(rows[r], group));
    }
    UNROLL for (int r = 0; r < Rows; ++r) add_group(r, last, w.decode_last(rows[r]));
  }
};

// For int4 rows of whole 32-byte blocks, at half the instructions. A lane holds eight consecutive
// nibbles, and a mask picks nibble j where it lies, as 16^j times its value; pack() has divided
// the matching input by 16^j. Flipping a nibble's sign bit adds 8, so each sum starts from
// -8 times its inputs. The top nibble's sign is the lane's own, and needs no flip.
struct NibbleDot {
  static constexpr int64_t kColumns = 64, kPacked = kColumns + kLanes, kMostTokens = 3;
  static constexpr int rows_at_once(int tokens) { return tokens <= 2 ? 2 : 1; }
  static INLINE int64_t width(int64_t columns) { return columns / kColumns * kPacked; }

  template <class Real>
  static void pack(const Real* x, int64_t columns, float* to) {
    for (const Real* end = x + columns; x < end; x += kColumns, to += kPacked) {
      for (int lane = 0; lane < kLanes; ++lane) {
        float flipped = 0;
        UNROLL for (int j = 0; j < 8; ++j) {
          const float input = x[lane * 8 + j];
          to[j * kLanes + lane] = input / float(1 << 4 * j);
          if (j < 7) flipped += input;
        }
        to[kColumns + lane] = -8 * flipped;
      }
    }
  }

  template <int Rows, int Tokens>
  static INLINE void add(const Int4Matrix& w, const int64_t (&rows)[Rows], const float* inputs,
                         Floats (&sums)[Rows][Tokens]) {
    const int64_t blocks = w.columns / kColumns, stride = width(w.columns);
    for (int64_t block = 0; block < blocks; ++block, inputs += kPacked) {
      w.prefetch(rows[0] + 4, block * Rows * 4);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const int64_t index = rows[r] * blocks + block;
        const Words codes = load<Words>(w.codes + index * (kColumns / 2)) ^ 0x08888888u;
        Floats partial[Tokens];
        UNROLL for (int t = 0; t < Tokens; ++t)
          partial[t] = load<Floats>(inputs + t * stride + kColumns);
        UNROLL for (int j = 0; j < 8; ++j) {
          const Floats weights = __builtin_convertvector((Ints)(codes & (0xFu << 4 * j)), Floats);
          UNROLL for (int t = 0; t < Tokens; ++t)
            partial[t] += weights * load<Floats>(inputs + t * stride + j * kLanes);
        }
        const Floats scales = lane_scales(w.scales + index * 4);
        UNROLL for (int t = 0; t < Tokens; ++t) sums[r][t] += partial[t] * scales;
      }
    }
  }

 private:
  // Two lanes share a group.
  static INLINE Floats lane_scales(const BFloat16* s) {
#ifdef USE_AVX2
    constexpr uint32_t a = 0x01008080, b = 0x03028080, c = 0x05048080, d = 0x07068080;
    const __m256i four = _mm256_set1_epi64x(load<int64_t>(s));
    return (Floats)_mm256_shuffle_epi8(four, (__m256i)Words{a, a, b, b, c, c, d, d});
#else
    return Floats{s[0], s[0], s[1], s[1], s[2], s[2], s[3], s[3]};
#endif
  }
};
