// out = x @ W.T + bias for a compressed W, summed in float32. Loaded by ops/cpu.py.
#include <algorithm>
#include <memory>
#include <new>
#include <type_traits>

#include "decode.h"
#include "dot.h"

namespace {

// Up to this many tokens, weights go from memory through registers straight into the sums.
constexpr int64_t kStreamTokens = 10;
// Beyond it, a panel of weights is decoded into L2 once and meets every tile of tokens there.
// The sums of one step fill three quarters of the registers.
#ifdef __AVX512F__
using Wide = float __attribute__((vector_size(64)));
constexpr int64_t kTileRows = 8, kTilesAtOnce = 3, kPanelRows = 144;
#else
using Wide = Floats;
constexpr int64_t kTileRows = 6, kTilesAtOnce = 1, kPanelRows = 48;
#endif
constexpr int64_t kTileTokens = 16, kPanelColumns = 256, kPanelTokens = 512;
constexpr int64_t kWideLanes = sizeof(Wide) / sizeof(float);

struct Scratch {
  explicit Scratch(int64_t floats) : vectors(new Wide[ceil_div(floats, kWideLanes)]) {}
  float* data() const { return reinterpret_cast<float*>(vectors.get()); }
  std::unique_ptr<Wide[]> vectors;
};

template <class Matrix, class Real>
struct Product {
  Matrix w;
  const Real* x;
  const Real* bias;
  Real* out;
  int64_t tokens;
  int threads;
  int64_t groups = ceil_div(w.columns, kGroup);
  int64_t width = groups * kGroup;

  void run() const {
    if (tokens > kStreamTokens) return panels();
    if constexpr (std::is_same_v<Matrix, Int4Matrix>)
      if (w.columns % NibbleDot::kColumns == 0) return stream<NibbleDot>();
    stream<GroupDot>();
  }

  INLINE void finish(int64_t token, int64_t row, float sum) const {
    out[token * w.rows + row] = sum * w.row_scale(row) + (bias ? float(bias[row]) : 0.0f);
  }

  // Rows past the end repeat the last one, and their sums are dropped.
  template <class Dot, int Rows, int Tokens>
  INLINE void stream_rows(const float* inputs, int64_t token, int64_t first) const {
    int64_t rows[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) rows[r] = std::min(first + r, w.rows - 1);
    Floats sums[Rows][Tokens] = {};
    Dot::add(w, rows, inputs + token * Dot::width(w.columns), sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats s = sums[r][t];
        const float sum = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
        if (first + r < w.rows) finish(token + t, first + r, sum);
      }
    }
  }

  template <class Dot, int Tokens>
  void stream_four_rows(const float* inputs, int64_t token, int64_t first) const {
    constexpr int rows = Dot::rows_at_once(Tokens);
    for (int r = 0; r < 4; r += rows) stream_rows<Dot, rows, Tokens>(inputs, token, first + r);
  }

  template <class Dot>
  void stream() const {
    const Scratch scratch(tokens * Dot::width(w.columns));
    float* inputs = scratch.data();
    for (int64_t t = 0; t < tokens; ++t)
      Dot::pack(x + t * w.columns, w.columns, inputs + t * Dot::width(w.columns));
#pragma omp parallel for num_threads(threads) schedule(guided, 8)
    for (int64_t row = 0; row < w.rows; row += 4) {
      for (int64_t t = 0; t < tokens; t += Dot::kMostTokens) {
        switch (std::min(tokens - t, Dot::kMostTokens)) {
          case 1: stream_four_rows<Dot, 1>(inputs, t, row); break;
          case 2: stream_four_rows<Dot, 2>(inputs, t, row); break;
          case 3: stream_four_rows<Dot, 3>(inputs, t, row); break;
          default: stream_four_rows<Dot, Dot::kMostTokens>(inputs, t, row);
        }
      }
    }
  }

  // Writes one tile of tokens as [column][token], with zeros past the last of either.
  void pack_tile(int64_t first, float* tile) const {
    const int64_t count = std::min(kTileTokens, tokens - first);
    for (int64_t start = 0; start < width; start += kGroup) {
      const int64_t end = std::min(start + kGroup, w.columns);
      std::fill_n(tile + start * kTileTokens, kGroup * kTileTokens, 0.0f);
      for (int64_t t = 0; t < count; ++t)
        for (int64_t k = start; k < end; ++k)
          tile[k * kTileTokens + t] = x[(first + t) * w.columns + k];
    }
  }

  void decode_panel(int64_t first, int64_t rows, int64_t start, int64_t end, float* panel) const {
    const Matrix m = w;  // A local copy, which the stores below cannot alias.
    const int64_t last = groups - 1;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = std::min(first + r, m.rows - 1);
      float* to = panel + r * kPanelColumns;
      for (int64_t group = start / kGroup; group < end / kGroup; ++group, to += kGroup) {
        if (group % 4 == 0) m.prefetch(row, group + kPanelColumns / kGroup);
        const Group weights = group < last ? m.decode(row, group) : m.decode_last(row);
        store(to, weights.low);
        store(to + kLanes, weights.high);
      }
    }
  }

  // Adds kTileRows rows of the panel, times the first Tiles of the tiles left, to their totals.
  template <int Tiles = kTilesAtOnce>
  void multiply_tiles(const float* panel, const float* tile, int64_t left, int64_t columns,
                      float* total) const {
    if constexpr (Tiles > 1)
      if (left < Tiles) return multiply_tiles<Tiles - 1>(panel, tile, left, columns, total);
    constexpr int parts = kTileTokens / kWideLanes, vectors = Tiles * parts;
    const auto at = [](auto* first, int64_t tile_size, int v) __attribute__((always_inline)) {
      return first + v / parts * tile_size * kTileTokens + v % parts * kWideLanes;
    };
    Wide sums[kTileRows][vectors] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < columns; ++k) {
      Wide inputs[vectors];
      UNROLL for (int v = 0; v < vectors; ++v)
        inputs[v] = load<Wide>(at(tile + k * kTileTokens, width, v));
      UNROLL for (int r = 0; r < kTileRows; ++r)
        UNROLL for (int v = 0; v < vectors; ++v)
          sums[r][v] += panel[r * kPanelColumns + k] * inputs[v];
    }
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      UNROLL for (int v = 0; v < vectors; ++v) {
        float* to = at(total + r * kTileTokens, kPanelRows, v);
        store(to, load<Wide>(to) + sums[r][v]);
      }
    }
  }

  // Computes `rows` outputs, from row `first` on, for `count` tokens from `token` on.
  void panel_rows(const float* tiles, int64_t token, int64_t count, int64_t first,
                  int64_t rows) const {
    alignas(64) float panel[kPanelRows * kPanelColumns];
    alignas(64) float totals[kPanelTokens / kTileTokens][kPanelRows][kTileTokens];
    const int64_t tile_count = ceil_div(count, kTileTokens);
    std::memset(totals, 0, tile_count * sizeof totals[0]);
    for (int64_t start = 0; start < width; start += kPanelColumns) {
      const int64_t end = std::min(start + kPanelColumns, width);
      decode_panel(first, ceil_div(rows, kTileRows) * kTileRows, start, end, panel);
      for (int64_t i = 0; i < tile_count; i += kTilesAtOnce) {
        const float* tile = tiles + (i * width + start) * kTileTokens;
        const int64_t left = tile_count - i;
        for (int64_t r = 0; r < rows; r += kTileRows)
          multiply_tiles(panel + r * kPanelColumns, tile, left, end - start, totals[i][r]);
      }
    }
    for (int64_t t = 0; t < count; ++t)
      for (int64_t r = 0; r < rows; ++r)
        finish(token + t, first + r, totals[t / kTileTokens][r][t % kTileTokens]);
  }

  void panels() const {
    const int64_t most_tiles = ceil_div(std::min(tokens, kPanelTokens), kTileTokens);
    const Scratch tiles(most_tiles * kTileTokens * width);
    // Panels are as tall as an equal number for each thread allows.
    const int64_t panel_count = ceil_div(w.rows, threads * kPanelRows) * threads;
    const int64_t height = ceil_div(w.rows, panel_count * kTileRows) * kTileRows;
#pragma omp parallel num_threads(threads)
    for (int64_t token = 0; token < tokens; token += kPanelTokens) {
      const int64_t count = std::min(kPanelTokens, tokens - token);
#pragma omp for
      for (int64_t t = 0; t < count; t += kTileTokens)
        pack_tile(token + t, tiles.data() + t * width);
#pragma omp for schedule(dynamic)
      for (int64_t row = 0; row < w.rows; row += height)
        panel_rows(tiles.data(), token, count, row, std::min(height, w.rows - row));
    }
  }
};

template <class Matrix, class Real>
void expand(const Matrix w, Real* out, int threads) {
  const int64_t last = (w.columns - 1) / kGroup;
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < w.rows; ++row) {
    const float scale = w.row_scale(row);
    const auto write = [&](int64_t group, Group weights, int64_t count) {
      float values[kGroup];
      store(values, weights.low * scale);
      store(values + kLanes, weights.high * scale);
      std::copy_n(values, count, out + row * w.columns + group * kGroup);
    };
    for (int64_t group = 0; group < last; ++group) write(group, w.decode(row, group), kGroup);
    write(last, w.decode_last(row), w.columns - last * kGroup);
  }
}

// Calls `job` with the matrix, and with `out` as a pointer of its real type.
template <class Job>
void dispatch(int int4, const uint8_t* codes, const BFloat16* scales, int64_t rows,
              int64_t columns, int bfloat16, void* out, Job job) {
  const auto with = [&](auto matrix) {
    bfloat16 ? job(matrix, static_cast<BFloat16*>(out)) : job(matrix, static_cast<float*>(out));
  };
  int4 ? with(Int4Matrix{codes, scales, rows, columns})
       : with(Fp8Matrix{codes, scales, rows, columns});
}

template <class Matrix, class Real>
void multiply(Matrix w, const void* x, const void* bias, Real* out, int64_t tokens, int threads) {
  const auto typed = [](const void* data) { return static_cast<const Real*>(data); };
  Product<Matrix, Real>{w, typed(x), typed(bias), out, tokens, threads}.run();
}

}  // namespace

// Both return 0, or 1 if memory ran out.
extern "C" int linear(int int4, const uint8_t* codes, const BFloat16* scales, int64_t rows,
                      int64_t columns, int bfloat16, void* out, int threads, const void* x,
                      const void* bias, int64_t tokens) try {
  dispatch(int4, codes, scales, rows, columns, bfloat16, out,
           [&](auto w, auto* typed) { multiply(w, x, bias, typed, tokens, threads); });
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

extern "C" int expand(int int4, const uint8_t* codes, const BFloat16* scales, int64_t rows,
                      int64_t columns, int bfloat16, void* out, int threads) {
  dispatch(int4, codes, scales, rows, columns, bfloat16, out,
           [&](auto w, auto* typed) { expand(w, typed, threads); });
  return 0;
}
