// A strip of a weight, with one row in each lane: its words, scales and zero points.
#pragma once

#include "job.h"

template <class Codes, int Depth>
struct Strip {
  static constexpr int kCodes = Codes::kCodes, kGroups = ceil_div(Depth / 16, kLanes) * kLanes;
  Words words[Depth / kCodes];
  // A scale for a whole row is left out, and applied to the row's sum.
  Floats scales[kGroups], zeros[kGroups];
  int64_t count;  // Of words.
  int shift;      // From a word to its group.
  bool scaled, has_zeros;

  // Takes `columns` columns from `start` on. Rows past the end repeat the last one.
  INLINE Strip(const Weight& w, int64_t row, int64_t start, int64_t columns)
      : count(columns / kCodes),
        shift(w.group_shift() - __builtin_ctz(kCodes)),
        scaled(w.groups > 1),
        has_zeros(w.zeros) {
    const int64_t bytes = w.row_bytes(), offset = start * 4 / kCodes;
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t at = offset + 4 * i;
      gather(w, row, words + i, [&](int64_t r) INLINED {
        return load_some<Words>(w.codes + r * bytes + at, bytes - at);
      });
    }
    const int64_t first = start >> w.group_shift();
    for (int64_t i = 0; i < groups(); i += kLanes) {
      if (scaled) {
        gather(w, row, reinterpret_cast<Words*>(scales + i), [&](int64_t r) INLINED {
          return (Words)w.load_scales(r * w.groups + first + i, (r + 1) * w.groups);
        });
      }
      if (has_zeros) {
        gather(w, row, reinterpret_cast<Words*>(zeros + i), [&](int64_t r) INLINED {
          return (Words)w.load_zeros(r * w.groups + first + i, (r + 1) * w.groups);
        });
      }
    }
  }

  INLINE int64_t groups() const { return ((count - 1) >> shift) + 1; }

  // Calls `use` with each word's number, its codes less their zero point, and their factor.
  template <class Use>
  INLINE void decode(Floats factor, Use use) const {
    const auto each = [&](auto subtract) INLINED {
      for (int64_t group = 0, i = 0; i < count; ++group) {
        const Floats scale = (scaled ? scales[group] * factor : factor) * Codes::kUnit;
        const Floats zero = subtract ? zeros[group] * (1 / Codes::kUnit) : Floats{};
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
  template <class Read>
  static INLINE void gather(const Weight& w, int64_t row, Words* to, Read read) {
    Words square[kLanes];
    UNROLL for (int r = 0; r < kLanes; ++r) square[r] = read(least(row + r, w.rows - 1));
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) to[i] = square[i];
  }
};
