// A strip is kStripRows rows of a weight, with one row in each lane: the rows' first words, then
// their second words, and so on. Scales and zero points lie likewise, by group. A matmul then reads
// memory in order, never adds across lanes, and scales a whole group's sum at once.
#pragma once

#include <omp.h>

#include "job.h"

#if USE_AVX512 || defined(__aarch64__)
constexpr int kVectors = 4;  // With 32 registers.
#else
constexpr int kVectors = 2;
#endif
// Rows and columns are filled up to multiples of these.
constexpr int64_t kStripRows = kVectors * kLanes, kStripColumns = 16;
using Sums = Floats[kVectors];

inline int64_t padded_columns(const Layout& w) { return round_up(w.columns, kStripColumns); }

struct StripBytes {
  int64_t codes, scales, zeros;

  explicit StripBytes(const Layout& w)
      : codes(kStripRows * padded_columns(w) * w.bits() / 8),
        scales(kStripRows * w.groups * size_of(w.scale_dtype)),
        zeros(w.zero_points ? kStripRows * w.groups : 0) {}
  int64_t all() const { return round_up(codes + scales + zeros, 64); }
};

template <class Codes>
void lay_codes(const Weight w, int64_t row, char* to) {
  const int64_t bytes = w.row_bytes(), count = padded_columns(w) / Codes::kCodes;
  for (int64_t i = 0, at = 0; i < count; i += kLanes, at += kVector) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t rows = w.rows - row - v * kLanes;
      const char* from = w.codes + (row + v * kLanes) * bytes + at;
      char* first = to + (i * kVectors + v) * kVector;
      Words square[kLanes];
      if (rows >= kLanes && at + kVector <= bytes) {
        UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load<Words>(from + r * bytes);
        transpose(square);
        UNROLL for (int j = 0; j < kLanes; ++j)
          store(first + j * kVectors * kVector, laid<Codes>(square[j]));
        continue;
      }
      uint32_t words[kLanes][kLanes] = {};
      for (int r = 0; r < least(rows, kLanes); ++r)
        for (int j = 0; j < kLanes && at + 4 * j < bytes; ++j)
          std::memcpy(&words[j][r], from + r * bytes + 4 * j, least(4, bytes - at - 4 * j));
      for (int j = 0; j < least(kLanes, count - i); ++j)
        store(first + j * kVectors * kVector, laid<Codes>(load<Words>(words[j])));
    }
  }
}

template <class T>
void lay_groups(const Layout w, int64_t row, const char* from, char* to) {
  const int64_t rows = least(kStripRows, w.rows - row);
  if (rows < kStripRows) std::memset(to, 0, kStripRows * w.groups * sizeof(T));
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t group = 0; group < w.groups; ++group)
      store(to + (group * kStripRows + r) * sizeof(T),
            load<T>(from + ((row + r) * w.groups + group) * sizeof(T)));
}

// Writes the strip that starts at `row` of a weight that is stored by rows.
inline void lay_strip(const Weight& w, int64_t row, char* codes, char* scales, char* zeros) {
  with_codes(w, [](auto kind) { return lay_codes<decltype(kind)>; })(w, row, codes);
  if (w.scale_dtype == kFloat32) lay_groups<uint32_t>(w, row, w.scales, scales);
  else lay_groups<uint16_t>(w, row, w.scales, scales);
  if (w.zero_points) lay_groups<int8_t>(w, row, w.zeros, zeros);
}

struct Strip {
  const char *codes, *scales, *zeros;
  const char* next;  // Where the next strip's codes come from.
  Dtype scale_dtype;

  // If the weight is stored by rows, the strip is made now, in this thread's spare one.
  Strip(const Weight& w, int64_t row, char* spares) : scale_dtype(w.scale_dtype) {
    const StripBytes bytes(w);
    if (const int64_t index = row / kStripRows; w.in_strips) {
      codes = w.codes + index * bytes.codes, next = codes + bytes.codes;
      scales = w.scales + index * bytes.scales, zeros = w.zeros + index * bytes.zeros;
    } else {
      char* own = spares + omp_get_thread_num() * bytes.all();
      lay_strip(w, row, own, own + bytes.codes, own + bytes.codes + bytes.scales);
      codes = own, scales = codes + bytes.codes, zeros = scales + bytes.scales;
      next = w.codes + (row + kStripRows) * w.row_bytes();
      for (int64_t i = 0; i < kStripRows * w.groups; i += 16)
        w.prefetch_group((row + kStripRows) * w.groups + i);
    }
    if (!w.zero_points) zeros = nullptr;
  }

  INLINE Words word(int64_t i, int v) const {
    return load<Words>(codes + (i * kVectors + v) * kVector);
  }
  INLINE void load_scales(int64_t group, Sums& to) const {
    const auto read = [&](Dtype dtype) INLINED {
      const char* from = scales + group * kStripRows * size_of(dtype);
      UNROLL for (int line = 0; line < kStripRows * size_of(dtype); line += 64)
        __builtin_prefetch(from + line + 1024);
      UNROLL for (int v = 0; v < kVectors; ++v)
        to[v] = load_floats(from, dtype, v * kLanes, kStripRows);
    };
    if (scale_dtype == kBFloat16) read(kBFloat16);
    else if (scale_dtype == kFloat16) read(kFloat16);
    else read(kFloat32);
  }
  INLINE Floats zero(int64_t group, int v) const {
    if (!v) __builtin_prefetch(zeros + group * kStripRows + 512);
    return to_floats(widen(load<LaneBytes>(zeros + group * kStripRows + v * kLanes)));
  }

  // Calls `use(word, v, values, scale)` for some columns, whose words it counts from 0. `values`
  // are codes less their zero point. `scale` is 1 if a row has only one, which is left to its sum.
  template <class Codes, class Use>
  INLINE void decode(const Layout& w, int64_t start, int64_t columns, Use use) const {
    constexpr int kCodes = Codes::kCodes;
    const int shift = w.group_shift();
    const bool scaled = w.groups > 1;
    const auto each = [&](auto subtract) INLINED {
      for (int64_t i = 0, group = start >> shift; i < columns / kCodes; ++group) {
        Sums scale, zero = {};
        load_scales(group, scale);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          scale[v] = (scaled ? scale[v] : splat(1)) * Codes::kUnit;
          if constexpr (subtract) zero[v] = this->zero(group, v) * (1 / Codes::kUnit);
        }
        for (const int64_t end = least(columns, ((group + 1) << shift) - start); i * kCodes < end;
             ++i) {
          UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats values[kCodes];
            laid_floats<Codes>(word(start / kCodes + i, v), values);
            if constexpr (subtract) UNROLL for (int j = 0; j < kCodes; ++j) values[j] -= zero[v];
            use(i, v, values, scale[v]);
          }
        }
      }
    };
    if constexpr (Codes::kFlips != 0)
      if (zeros) return each(std::true_type{});
    each(std::false_type{});
  }
};

// Writes one token's outputs for a strip.
inline void write_sums(const Job& job, int64_t row, int64_t token, const Sums& sums) {
  UNROLL for (int v = 0; v < kVectors; ++v, row += kLanes)
    store_floats(job.tokens[token].out, job.w.dtype, row, job.w.rows, sums[v] + job.load_bias(row));
}
