// Vectors of 32-bit lanes on AVX-512, on AVX2, and on any other processor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define USE_AVX512 1
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define USE_AVX2 1
#endif
#if USE_AVX512 && defined(__AVX512BF16__) && defined(__AVX512VBMI__)
#define USE_BF16 1
#endif
#if (USE_AVX512 && defined(__AVX512VNNI__)) || (USE_AVX2 && defined(__AVXVNNI__))
#define USE_VNNI 1
#endif
#if USE_BF16 && USE_VNNI && defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#define USE_AMX 1
#endif

#if USE_AVX512
#include <immintrin.h>
#define MM(name) _mm512_##name
using Raw = __m512i;
using HalfRaw = __m256i;
constexpr int kLanes = 16;
#elif USE_AVX2
#include <immintrin.h>
#define MM(name) _mm256_##name
using Raw = __m256i;
using HalfRaw = __m128i;
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int kVector = 4 * kLanes;
using Floats = float __attribute__((vector_size(kVector)));
using Ints = int32_t __attribute__((vector_size(kVector)));
using Words = uint32_t __attribute__((vector_size(kVector), may_alias));
using Shorts = int16_t __attribute__((vector_size(kVector)));
using Halves = uint16_t __attribute__((vector_size(kVector)));
using Bytes = uint8_t __attribute__((vector_size(kVector)));
using LaneHalves = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Reads at most `bytes`, which may be none, and fills the rest with zeros.
template <class T>
INLINE T load_some(const void* from, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t{sizeof(T)}, 1)) return load<T>(from);
  if (bytes <= 0) return T{};
#if USE_AVX512
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(T) == 64) return (T)_mm512_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(T) == 32) return (T)_mm256_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(T) == 16) return (T)_mm_maskz_loadu_epi8(mask, from);
#endif
  // Volatile, or this becomes a call, around which the loops above would save their registers.
  char some[sizeof(T)] = {};
  for (int64_t i = 0; i < bytes; ++i) some[i] = static_cast<const volatile char*>(from)[i];
  return load<T>(some);
}

template <class T>
INLINE void store_some(void* to, T value, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t{sizeof(T)}, 1)) return store(to, value);
  const T copy = value;
  if (bytes > 0) std::memcpy(to, &copy, bytes);
}

INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

template <class V>
INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

INLINE Floats permute(Floats values, Ints index) {
#if USE_AVX512
  return _mm512_permutexvar_ps((Raw)index, values);
#elif USE_AVX2
  return _mm256_permutevar8x32_ps(values, (Raw)index);
#else
  return Floats{values[index[0]], values[index[1]], values[index[2]], values[index[3]]};
#endif
}

// Combines all the lanes, into each of them.
template <class V, class Combine>
INLINE V across(V x, Combine combine) {
  UNROLL for (int distance = 1; distance < kLanes; distance *= 2)
    x = combine(x, (V)permute((Floats)x, lane_numbers() ^ distance));
  return x;
}

template <class V>
INLINE auto total(V x) {
  return across(x, [](V a, V b) INLINED { return a + b; })[0];
}

// Stops the compiler from reordering a chain of integer sums, which would spill its terms.
template <class V>
INLINE V settled(V x) {
#if defined(__AVX512F__) || USE_AVX2
  asm("" : "+v"(x));
#endif
  return x;
}

INLINE Ints widen(LaneBytes x) {
#ifdef MM
  __m128i bytes{};
  store(&bytes, x);
  return (Ints)MM(cvtepi8_epi32)(bytes);
#else
  return __builtin_convertvector(x, Ints);
#endif
}

INLINE Words widen(LaneHalves x) {
#ifdef MM
  return (Words)MM(cvtepu16_epi32)((HalfRaw)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

// For lanes from 0 to 65,535.
INLINE LaneHalves to_halves(Words x) {
#if USE_AVX2
  const Raw raw = (Raw)x;
  return (LaneHalves)_mm_packus_epi32(_mm256_castsi256_si128(raw), _mm256_extracti128_si256(raw, 1));
#else
  return __builtin_convertvector(x, LaneHalves);
#endif
}

// For lanes from -128 to 127.
INLINE LaneBytes to_bytes(Ints x) {
#if USE_AVX2
  const Raw raw = (Raw)x;
  const HalfRaw halves =
      _mm_packs_epi32(_mm256_castsi256_si128(raw), _mm256_extracti128_si256(raw, 1));
  return (LaneBytes)_mm_packs_epi16(halves, halves)[0];
#else
  return __builtin_convertvector(x, LaneBytes);
#endif
}

// Lane j of vector i changes places with lane i of vector j.
INLINE void transpose(Words (&v)[kLanes]) {
#ifdef MM
  Raw t[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Raw a = MM(unpacklo_epi32)((Raw)v[i], (Raw)v[i + 1]);
    const Raw b = MM(unpackhi_epi32)((Raw)v[i], (Raw)v[i + 1]);
    const Raw c = MM(unpacklo_epi32)((Raw)v[i + 2], (Raw)v[i + 3]);
    const Raw d = MM(unpackhi_epi32)((Raw)v[i + 2], (Raw)v[i + 3]);
    t[i] = MM(unpacklo_epi64)(a, c), t[i + 1] = MM(unpackhi_epi64)(a, c);
    t[i + 2] = MM(unpacklo_epi64)(b, d), t[i + 3] = MM(unpackhi_epi64)(b, d);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
#if USE_AVX512
    const Raw a = _mm512_shuffle_i32x4(t[i], t[i + 4], 0x88);
    const Raw b = _mm512_shuffle_i32x4(t[i], t[i + 4], 0xDD);
    const Raw c = _mm512_shuffle_i32x4(t[i + 8], t[i + 12], 0x88);
    const Raw d = _mm512_shuffle_i32x4(t[i + 8], t[i + 12], 0xDD);
    v[i] = (Words)_mm512_shuffle_i32x4(a, c, 0x88);
    v[i + 4] = (Words)_mm512_shuffle_i32x4(b, d, 0x88);
    v[i + 8] = (Words)_mm512_shuffle_i32x4(a, c, 0xDD);
    v[i + 12] = (Words)_mm512_shuffle_i32x4(b, d, 0xDD);
#else
    v[i] = (Words)_mm256_permute2x128_si256(t[i], t[i + 4], 0x20);
    v[i + 4] = (Words)_mm256_permute2x128_si256(t[i], t[i + 4], 0x31);
#endif
  }
#else
  const Words a = v[0], b = v[1], c = v[2], d = v[3];
  UNROLL for (int i = 0; i < 4; ++i) v[i] = Words{a[i], b[i], c[i], d[i]};
#endif
}
