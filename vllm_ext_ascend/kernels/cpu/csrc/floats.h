// Arrays of float32, BF16 or float16, read and written as vectors of float32.
#pragma once

#include "simd.h"

enum Dtype : int64_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

INLINE Floats from_float16(LaneHalves halves) {
#ifdef MM
  return MM(cvtph_ps)((HalfRaw)halves);
#else
  const Words bits = widen(halves), size = bits & 0x7FFF;
  const Words normal = (size << 13) + (112 << 23);
  const Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
  const Words value = size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal | 0x7F800000;
  return (Floats)(value | (bits & 0x8000) << 16);
#endif
}

INLINE LaneHalves to_float16(Floats x) {
#ifdef MM
  return (LaneHalves)MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Words size = (Words)magnitude(x);
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(magnitude(x) + 0.5f) - (126 << 23);
  const Words beyond = 0x7C00 | ((Words)(x != x) & 0x200);
  const Words value = size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : beyond;
  return __builtin_convertvector(value | ((Words)x >> 16 & 0x8000), LaneHalves);
#endif
}

INLINE LaneHalves to_bfloat16(Floats x) {
  const Words bits = (Words)x, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return to_halves(x == x ? nearest_even : Words{} + 0x7FC0);
}

// Elements from `index` on, and zeros from `end` on.
INLINE Floats load_floats(const char* array, Dtype dtype, int64_t index, int64_t end) {
  if (dtype == kFloat32) return load_some<Floats>(array + 4 * index, 4 * (end - index));
  const auto halves = load_some<LaneHalves>(array + 2 * index, 2 * (end - index));
  return dtype == kBFloat16 ? (Floats)(widen(halves) << 16) : from_float16(halves);
}

INLINE void store_floats(char* array, Dtype dtype, int64_t index, int64_t end, Floats x) {
  if (dtype == kFloat32) return store_some(array + 4 * index, x, 4 * (end - index));
  const LaneHalves halves = dtype == kBFloat16 ? to_bfloat16(x) : to_float16(x);
  store_some(array + 2 * index, halves, 2 * (end - index));
}

#if USE_BF16
// The upper halves of two floats in each lane, which is exact if they are BF16 values.
INLINE Words pair_up(Floats first, Floats second) {
  return (Words)first >> 16 | ((Words)second & 0xFFFF0000);
}

INLINE Words round_to_pairs(Floats first, Floats second) {
  const Ints interleave = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Words)_mm512_permutexvar_epi16((Raw)interleave, (Raw)_mm512_cvtne2ps_pbh(second, first));
}
#endif
