// For Intel's AMX, in BF16. Weights are the left operand, so they are decoded along their rows as
// they are stored. Inputs are transposed once, and put in the order that decoding leaves.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "job.h"

// Linux lends a process the tile registers on request.
inline bool amx_permitted() {
  constexpr int request_permission = 0x1023, tile_data = 18;
  static const bool permitted = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return permitted;
}

template <class Codes>
struct Amx {
  static constexpr bool kNibbles = Codes::kCodes == 8;
  // A tile is 16 vectors: 32 columns of 16 rows or tokens, or the sums of 16 rows and 16 tokens.
  using Tile = Words[kLanes];
  static constexpr int64_t kTileColumns = 32, kStep = 2 * kTileColumns;
  // A panel fits the first-level cache, and the inputs of a span of columns fit the second.
  static constexpr int64_t kPanelRows = 2 * kLanes, kDepth = 512, kSpanBytes = 1 << 20;
  static constexpr int64_t kRows = 4 * kPanelRows, kTokens = 256;
  using Panel = Words[kDepth / kTileColumns][kPanelRows];
  using Sums = Floats[kPanelRows];

  static int64_t padded(int64_t columns) { return ceil_div(columns, kStep) * kStep; }
  static int64_t token_bytes(const Layout& w) { return 2 * padded(w.columns); }

  static Tile* inputs(const Job& job, int64_t token) {
    return reinterpret_cast<Tile*>(job.packed + token * token_bytes(job.w));
  }

  // The column, of a step's 64, that each half of each lane of its two vectors holds.
  struct Order {
    alignas(64) uint16_t columns[kStep] = {};
    constexpr Order() {
      for (int i = 0; i < kStep; ++i) {
        const int vector = i / 32, half = i % 32;
        columns[i] = kNibbles ? 32 * vector + half % 8 * 4 + half / 8
                              : half / 2 * 4 + 2 * vector + half % 2;
      }
    }
  };

  static void pack(const Job& job, int64_t first) {
    static constexpr Order order;
    const int64_t bytes = 2 * job.w.columns, count = least(kLanes, job.count - first);
    Tile* to = inputs(job, first);
    for (int64_t at = 0; at < bytes; at += 2 * kStep) {
      for (int half = 0; half < 2; ++half, ++to) {
        const Raw picks = load<Raw>(order.columns + half * kTileColumns);
        Tile tile = {};
        for (int64_t t = 0; t < count; ++t) {
          const char* x = job.tokens[first + t].x + at;
          const Raw low = load_some<Raw>(x, bytes - at);
          const Raw high = load_some<Raw>(x + kVector, bytes - at - kVector);
          tile[t] = (Words)_mm512_permutex2var_epi16(low, picks, high);
        }
        transpose(tile);
        UNROLL for (int i = 0; i < kLanes; ++i) (*to)[i] = tile[i];
      }
    }
  }

  // A row's scales and zero points within a panel. One scale for a whole row is left to its sum.
  struct Groups {
    alignas(64) float scales[kDepth / 16], zeros[kDepth / 16];

    INLINE Groups(const Weight& w, int64_t row, int64_t start) {
      const int64_t first = row * w.groups + (start >> w.group_shift()), end = (row + 1) * w.groups;
      w.prefetch_group(first + kPanelRows * w.groups);
      for (int i = 0; i <= (kDepth - 1) >> w.group_shift(); i += kLanes) {
        store(scales + i, w.groups > 1 ? w.load_scales(first + i, end) : splat(1));
        store(zeros + i, w.zeros ? w.load_zeros(first + i, end) : Floats{});
      }
    }
  };

  // Nibbles are looked up among the 16 values of their group. A vector may span two groups.
  template <int Shift>
  static INLINE void decode_nibbles(const Groups& groups, const char* codes, int64_t bytes,
                                    int64_t columns, Words* to) {
    constexpr int vectors = Shift > 5 ? 2 : 1;
    const Words shifts = (Words)lane_numbers() / 4 * 4;
    const Words upper = ((Words)lane_numbers() >> 1 & 1) * 0x00100010;
    const auto values = [&](int64_t column) INLINED {
      return (Codes::kValues - groups.zeros[column >> Shift]) * groups.scales[column >> Shift];
    };
    for (int64_t column = 0; column < columns;) {
      const Floats second = values(Shift > 4 ? column : column + 16);
      const Raw table = (Raw)_mm512_cvtne2ps_pbh(second, values(column));
      UNROLL for (int v = 0; v < vectors; ++v, column += kTileColumns, to += kPanelRows) {
        const __m128i some = load_some<__m128i>(codes + column / 2, bytes - column / 2);
        Words picks = (Words)_mm512_broadcast_i32x4(some) >> shifts;
        if (Shift == 4) picks = (picks & 0x000F000F) | upper;
        *to = (Words)_mm512_permutexvar_epi16((Raw)picks, table);
      }
    }
  }

  static void decode(const Weight w, int64_t first, int64_t start, int64_t columns, Panel& panel) {
    const int64_t offset = kNibbles ? start / 2 : start, bytes = w.row_bytes() - offset;
    const int shift = w.group_shift();
    for (int r = 0; r < kPanelRows; ++r) {
      const int64_t row = least(first + r, w.rows - 1);  // Sums past the end are dropped.
      const char* codes = w.codes + row * w.row_bytes() + offset;
      for (int64_t at = 0; at < (kNibbles ? columns / 2 : columns); at += kVector)
        __builtin_prefetch(codes + kPanelRows * w.row_bytes() + at, 0, 2);
      Words* to = &panel[0][r];
      if constexpr (kNibbles) {
        const Groups groups(w, row, start);
        if (shift == 4) decode_nibbles<4>(groups, codes, bytes, columns, to);
        else if (shift == 5) decode_nibbles<5>(groups, codes, bytes, columns, to);
        else if (shift == 6) decode_nibbles<6>(groups, codes, bytes, columns, to);
        else if (shift == 7) decode_nibbles<7>(groups, codes, bytes, columns, to);
        else decode_nibbles<31>(groups, codes, bytes, columns, to);
      } else if (w.groups == 1 && !w.zeros) {
        for (int64_t at = 0; at < columns; at += kStep, to += 2 * kPanelRows) {
          Words pairs[2];
          Codes::pairs(load_some<Words>(codes + at, bytes - at), pairs);
          to[0] = pairs[0], to[kPanelRows] = pairs[1];
        }
      } else {
        const Groups groups(w, row, start);
        for (int64_t at = 0; at < columns; at += kStep, to += 2 * kPanelRows) {
          const Ints picks = (lane_numbers() * 4 + int32_t(at)) >> shift;
          const int64_t base = (at >> shift) / kLanes * kLanes;
          const Floats scale = permute(load<Floats>(groups.scales + base), picks);
          const Floats zero = permute(load<Floats>(groups.zeros + base), picks);
          Floats values[4];
          Codes::floats(load_some<Words>(codes + at, bytes - at), values);
          UNROLL for (int j = 0; j < 4; ++j) values[j] = (values[j] - zero) * scale;
          to[0] = round_to_pairs(values[0], values[1]);
          to[kPanelRows] = round_to_pairs(values[2], values[3]);
        }
      }
    }
  }

  // Adds to the sums of 16 tokens, or of 32. Registers 0 to 3 hold them.
  template <bool Both>
  static INLINE void multiply(const Panel& panel, int64_t columns, const Tile* x, const Tile* y,
                              Sums* sums, bool fresh) {
    if (fresh) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, sums[0], kVector);
      _tile_loadd(1, sums[0] + kLanes, kVector);
      if (Both) _tile_loadd(2, sums[1], kVector);
      if (Both) _tile_loadd(3, sums[1] + kLanes, kVector);
    }
    for (int64_t k = 0; k < columns / kTileColumns; ++k) {
      _tile_stream_loadd(6, x[k], kVector);
      _tile_loadd(4, panel[k], kVector);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(5, panel[k] + kLanes, kVector);
      _tile_dpbf16ps(1, 5, 6);
      if (!Both) continue;
      _tile_stream_loadd(7, y[k], kVector);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums[0], kVector);
    _tile_stored(1, sums[0] + kLanes, kVector);
    if (Both) _tile_stored(2, sums[1], kVector);
    if (Both) _tile_stored(3, sums[1] + kLanes, kVector);
  }

  static void write(const Job& job, int64_t row, int64_t first, int64_t end, const Sums* sums) {
    const Weight& w = job.w;
    float scale[kPanelRows], bias[kPanelRows];
    for (int r = 0; r < kPanelRows; r += kLanes) {
      store(scale + r, (w.groups > 1 ? splat(1) : w.load_scales(row + r, w.rows)) * Codes::kUnit);
      store(bias + r, job.load_bias(row + r));
    }
    for (; first < end; first += kLanes, ++sums) {
      const auto value = [&](int r) INLINED { return (*sums)[r] * scale[r] + bias[r]; };
      Tile tile;
      UNROLL for (int i = 0; i < kLanes; ++i)
        tile[i] = round_to_pairs(value(2 * i), value(2 * i + 1));
      transpose(tile);
      for (int64_t t = 0; t < least(kLanes, end - first); ++t)
        store_some(job.tokens[first + t].out + 2 * row, tile[t], 2 * (w.rows - row));
    }
  }

  static void run(const Job& job, int64_t row, int64_t first, int64_t end) {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
    const int64_t columns = padded(job.w.columns), blocks = ceil_div(end - first, kLanes);
    const int64_t span = kSpanBytes / (2 * kDepth * kLanes * blocks) * kDepth;
    const int64_t panels = ceil_div(least(kRows, job.w.rows - row), kPanelRows);
    Panel panel;
    Sums all[kRows / kPanelRows * kTokens / kLanes];
    for (int64_t from = 0; from < columns; from += span) {
      for (int64_t p = 0; p < panels; ++p) {
        Sums* sums = all + (span < columns ? p * blocks : 0);
        for (int64_t start = from; start < least(from + span, columns); start += kDepth) {
          const int64_t depth = least(kDepth, columns - start);
          decode(job.w, row + p * kPanelRows, start, depth, panel);
          // GCC does not know that its tile intrinsics touch memory.
          asm volatile("" ::"r"(panel), "r"(all) : "memory");
          for (int64_t b = 0; b < blocks; b += 2) {
            const Tile* x = inputs(job, first + b * kLanes) + start / kTileColumns;
            const Tile* y = x + columns / kTileColumns;
            const int64_t token = first + b * kLanes, last = least(token + 2 * kLanes, end);
            for (int64_t t = token; start + depth == columns && t < last; ++t)
              __builtin_prefetch(job.tokens[t].out + 2 * (row + p * kPanelRows), 1, 2);
            if (b + 1 < blocks) multiply<true>(panel, depth, x, y, sums + b, !start);
            else multiply<false>(panel, depth, x, y, sums + b, !start);
          }
          asm volatile("" ::"r"(panel), "r"(all) : "memory");
        }
        if (from + span >= columns) write(job, row + p * kPanelRows, first, end, sums);
      }
    }
    _tile_release();
  }

  static constexpr Method kMethod = {kRows, token_bytes, pack, run, kLanes, kTokens};
};
