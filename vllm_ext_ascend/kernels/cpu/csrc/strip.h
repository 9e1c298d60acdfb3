// A strip of a weight, with one row in each lane: its words, scales and zero points.
#pragma once

#include <type_traits>

#include "job.h"

struct Strip {
  static constexpr int kMostColumns = 256;
  Words words[kMostColumns / 4];
  // A scale for a whole row is left out, and applied to the row's sum.
  Words scales[kMostColumns / 16], zeros[kMostColumns / 16];
  int64_t count;  // Of words.
  int shift;      // From a word to its group.
  bool scaled, has_zeros;

  // Takes `columns` columns from `start` on. Rows past the end repeat the last one.
  __attribute__((noinline)) Strip(const Weight w, int64_t row, int64_t start, int64_t columns)
      : count(columns >> (w.nibbles() ? 3 : 2)),
        shift(w.group_shift() - (w.nibbles() ? 3 : 2)),
        scaled(w.groups > 1),
        has_zeros(w.zeros) {
    const int64_t bytes = w.row_bytes(), offset = w.nibbles() ? start / 2 : start;
    const int64_t last = least(kLanes, w.rows - row) - 1;
    for (int64_t i = 0, at = offset; i < count; i += kLanes, at += kVector) {
      const char* codes = w.codes + row * bytes + at;
      if (last == kLanes - 1 && at + kVector <= bytes) {
        transpose_into(words + i, codes, bytes);
      } else {
        for (int r = 0; r < kLanes; ++r)
          words[i + r] = load_some<Words>(codes + least(r, last) * bytes, bytes - at);
        transpose_into(words + i, words + i, kVector);
      }
    }
    const int64_t first = start >> w.group_shift(), end = w.rows * w.groups;
    for (int64_t i = 0; i < groups(); i += kLanes) {
      const int64_t index = row * w.groups + first + i;
      if (scaled) {
        for (int r = 0; r < kLanes; ++r)
          scales[i + r] = (Words)w.load_scales(index + least(r, last) * w.groups, end);
        transpose_into(scales + i, scales + i, kVector);
      }
      if (has_zeros) {
        for (int r = 0; r < kLanes; ++r)
          zeros[i + r] = (Words)w.load_zeros(index + least(r, last) * w.groups, end);
        transpose_into(zeros + i, zeros + i, kVector);
      }
    }
    // The padding of a row may end in a group that is the next row's.
    if (scaled && first + groups() > w.groups) scales[groups() - 1] = Words{};
  }

  INLINE int64_t groups() const { return ((count - 1) >> shift) + 1; }

  // Calls `use` with each word's number, its codes less their zero point, and their factor.
  template <class Codes, class Use>
  INLINE void decode(Floats factor, Use use) const {
    constexpr int kCodes = Codes::kCodes;
    const auto each = [&](auto subtract) INLINED {
      for (int64_t group = 0, i = 0; i < count; ++group) {
        const Floats scale = (scaled ? (Floats)scales[group] * factor : factor) * Codes::kUnit;
        const Floats zero = subtract ? (Floats)zeros[group] * (1 / Codes::kUnit) : Floats{};
        for (const int64_t end = least(count, (group + 1) << shift); i < end; ++i) {
          Floats values[kCodes];
          Codes::floats(words[i], values);
          if constexpr (subtract) UNROLL for (int j = 0; j < kCodes; ++j) values[j] -= zero;
          use(i, values, scale);
        }
      }
    };
    has_zeros ? each(std::true_type{}) : each(std::false_type{});
  }

 private:
  static __attribute__((noinline)) void transpose_into(Words* to, const void* from,
                                                       int64_t stride) {
    Words square[kLanes];
    UNROLL for (int r = 0; r < kLanes; ++r)
      square[r] = load<Words>(static_cast<const char*>(from) + r * stride);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) to[i] = square[i];
  }
};
