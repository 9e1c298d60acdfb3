// Tiles for Intel's AMX. A panel is its right operand as it lies. Registers 0 to 3 hold the sums of
// 16 tokens for the strip's four vectors of rows, 4 holds inputs, and 6 and 7 take turns at weights.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "panel.h"
#include "terms.h"

// Linux lends a process the tile registers on request.
inline bool amx_permitted() {
  constexpr int request_permission = 0x1023, tile_data = 18;
  static const bool permitted = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return permitted;
}

// GCC does not know that its tile intrinsics touch memory.
INLINE void share_with_tiles(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// Gives every register 16 rows of 64 bytes for as long as it lives.
struct TileRegisters {
  INLINE TileRegisters() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    share_with_tiles(&shapes);
    _tile_loadconfig(&shapes);
  }
  INLINE ~TileRegisters() { _tile_release(); }
};

// The intrinsics are macros that need their registers as literals.
#define EACH_SUM(apply) apply(0, 6) apply(1, 7) apply(2, 6) apply(3, 7)

// Adds the products of 16 tokens and `words` of a panel to the sums in the registers.
template <class Tiles>
INLINE void multiply_registers(const typename Tiles::Panel& panel, const typename Tiles::Inputs* x,
                               int64_t words, Lookahead& ahead) {
  for (int64_t k = 0; k < words; k += kLanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) ahead.step();
    _tile_stream_loadd(4, x->terms + k, sizeof *x);
#define MULTIPLY(v, weights)                                          \
  _tile_loadd(weights, &panel.terms[k][v], sizeof(Sums));             \
  if constexpr (Tiles::kTerms == 2) _tile_dpbf16ps(v, 4, weights);    \
  else _tile_dpbsud(v, 4, weights);
    EACH_SUM(MULTIPLY)
#undef MULTIPLY
  }
}

#define ZERO_SUM(v, _) _tile_zero(v);
#define LOAD_SUM(v, _) _tile_loadd(v, &sums[0][v], sizeof(Sums));
#define STORE_SUM(v, _) _tile_stored(v, &sums[0][v], sizeof(Sums));

struct AmxBf16Tiles : FloatTiles<Bf16Math> {
  static void multiply(const Panel& panel, const Inputs* x, int64_t tokens, int64_t columns,
                       Sums* totals, Lookahead ahead) {
    const TileRegisters registers;
    share_with_tiles(&panel), share_with_tiles(totals);
    ahead.stride = ceil_div(ahead.stride, ceil_div(tokens, kLanes));
    for (int64_t t = 0; t < tokens; t += kLanes) {
      Sums* sums = totals + t;
      EACH_SUM(LOAD_SUM)
      multiply_registers<AmxBf16Tiles>(panel, x + t, columns / kTerms, ahead);
      EACH_SUM(STORE_SUM)
    }
    share_with_tiles(totals);
  }
};

// For integer codes with one scale a row, and rotated inputs. Taking sums out of the registers is
// slow, so a whole panel's inputs share a step, which would be too coarse without the rotation.
struct AmxInt8Tiles {
  static constexpr int kTerms = 4, kDepth = 512;
  struct alignas(64) Inputs {
    uint32_t terms[kDepth / kTerms];
    BlockHeader header;
  };
  struct Panel {
    Words terms[kDepth / kTerms][kVectors];
  };

  template <class Codes>
  static void pack(const Layout& w, const char* x, int64_t start, Inputs& to) {
    Floats values[kDepth / kLanes];
    for (int i = 0; i < kDepth / kLanes; ++i)
      values[i] = load_floats(x, w.dtype, start + i * kLanes, w.columns);
    to.header = Int8Terms<Codes>::pack(values, kDepth / kLanes, reinterpret_cast<char*>(to.terms));
  }

  template <class Codes>
  static INLINE float decode(const Layout&, const Strip& strip, int64_t start, int64_t columns,
                             Panel& panel) {
    constexpr int parts = Codes::kCodes / kTerms;
    for (int64_t i = 0; i < columns / Codes::kCodes; ++i)
      UNROLL for (int v = 0; v < kVectors; ++v)
        UNROLL for (int j = 0; j < parts; ++j)
          panel.terms[i * parts + j][v] = Codes::bytes(strip.word(start / Codes::kCodes + i, v), j);
    return 1;
  }

  static void multiply(const Panel& panel, const Inputs* x, int64_t tokens, int64_t columns,
                       Sums* totals, Lookahead ahead) {
    const TileRegisters registers;
    share_with_tiles(&panel);
    ahead.stride = ceil_div(ahead.stride, ceil_div(tokens, kLanes));
    for (int64_t first = 0; first < tokens; first += kLanes) {
      Ints sums[kLanes][kVectors];
      EACH_SUM(ZERO_SUM)
      multiply_registers<AmxInt8Tiles>(panel, x + first, columns / kTerms, ahead);
      share_with_tiles(sums);
      EACH_SUM(STORE_SUM)
      share_with_tiles(sums);
      for (int64_t t = 0; t < least(kLanes, tokens - first); ++t) {
        const BlockHeader& header = x[first + t].header;
        UNROLL for (int v = 0; v < kVectors; ++v)
          totals[first + t][v] += to_floats(sums[t][v] + header.offset) * header.step;
      }
    }
  }
};
