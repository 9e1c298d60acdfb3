// The rotation of weights/rotation.py, as a fast Walsh-Hadamard transform in float32.
#pragma once

#include "job.h"

constexpr int64_t kWidestRotation = 1024;

// Writes one token's x·R, rounded once to its dtype.
inline void rotate_token(const Layout w, const char* x, char* out) {
  const int64_t vectors = w.rotation / kLanes;
  const float gain = 1.0f / (1 << (__builtin_ctzll(w.rotation) + 1) / 2);
  Floats block[kWidestRotation / kLanes];
  for (int64_t start = 0; start < w.columns; start += w.rotation) {
    for (int64_t i = 0; i < vectors; ++i) {
      Floats v = load_floats(x, w.dtype, start + i * kLanes, w.columns) * gain;
      UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
        const Floats sign = (lane_numbers() & distance) == 0 ? splat(1) : splat(-1);
        v = v * sign + permute(v, lane_numbers() ^ distance);
      }
      block[i] = v;
    }
    for (int64_t distance = 1; distance < vectors; distance *= 2) {
      for (int64_t first = 0; first < vectors; first += 2 * distance) {
        for (int64_t i = first; i < first + distance; ++i) {
          const Floats a = block[i], b = block[i + distance];
          block[i] = a + b, block[i + distance] = a - b;
        }
      }
    }
    for (int64_t i = 0; i < vectors; ++i)
      store_floats(out, w.dtype, start + i * kLanes, w.columns, block[i]);
  }
}
