// A test double for AVX-512, VNNI, BF16 and AMX: the intrinsics that the kernels use, as plain loops
// after the pseudocode in Intel's manual. It is included before the kernels, and EMULATED picks the
// processor. An intrinsic that is missing here fails to compile.
#include <immintrin.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define ALDER_LAKE 1
#define SKYLAKE 2
#define SAPPHIRE_RAPIDS 3

namespace emulated {

template <class V>
union Lanes {
  V all;
  uint8_t u8[sizeof(V)];
  int8_t i8[sizeof(V)];
  uint16_t u16[sizeof(V) / 2];
  int16_t i16[sizeof(V) / 2];
  uint32_t u32[sizeof(V) / 4];
  float f32[sizeof(V) / 4];
  uint64_t u64[sizeof(V) / 8];

  template <class Other>
  Lanes(Other other) : all((V)other) {}
  Lanes() : all{} {}
};
using Z = Lanes<__v8di>;
using Y = Lanes<__v4di>;
using X = Lanes<__v2di>;

// Defines a function whose result has `value` in lane i of `field`.
#define LANEWISE(Result, name, parameters, field, value)                        \
  __attribute__((noinline, optimize("O2"))) inline Result name parameters {     \
    Lanes<Result> out;                                                          \
    for (int i = 0; i < int(sizeof out / sizeof *out.field); ++i) out.field[i] = (value); \
    return out.all;                                                             \
  }
#define HELPER inline __attribute__((always_inline))

HELPER int saturate16(int x) { return x < -32768 ? -32768 : x > 32767 ? 32767 : x; }

template <class A, class B>
HELPER uint32_t dot2(const A* a, const B* b) {
  return uint32_t(a[0] * b[0]) + uint32_t(a[1] * b[1]);
}

template <class A, class B>
HELPER uint32_t dot4(const A* a, const B* b) {
  return dot2(a, b) + dot2(a + 2, b + 2);
}

// BF16 instructions take subnormals for zero, and give none.
HELPER float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }

HELPER float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float x;
  __builtin_memcpy(&x, &bits, 4);
  return flushed(x);
}

HELPER uint16_t to_bf16(float x) {
  uint32_t bits;
  x = flushed(x);
  __builtin_memcpy(&bits, &x, 4);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

HELPER float dot_bf16(float sum, const uint16_t* a, const uint16_t* b) {
  sum = flushed(__builtin_fmaf(from_bf16(a[1]), from_bf16(b[1]), sum));
  return flushed(__builtin_fmaf(from_bf16(a[0]), from_bf16(b[0]), sum));
}

LANEWISE(__v4di, dpbusd, (Y s, Y a, Y b), u32, s.u32[i] + dot4(a.u8 + 4 * i, b.i8 + 4 * i))
LANEWISE(__v4di, dpwssd, (Y s, Y a, Y b), u32, s.u32[i] + dot2(a.i16 + 2 * i, b.i16 + 2 * i))
LANEWISE(__v8di, dpbusd512, (Z s, Z a, Z b), u32, s.u32[i] + dot4(a.u8 + 4 * i, b.i8 + 4 * i))
LANEWISE(__v8di, dpwssd512, (Z s, Z a, Z b), u32, s.u32[i] + dot2(a.i16 + 2 * i, b.i16 + 2 * i))
LANEWISE(__v16sf, dpbf16, (Z s, Z a, Z b), f32, dot_bf16(s.f32[i], a.u16 + 2 * i, b.u16 + 2 * i))
LANEWISE(__v8di, madd, (Z a, Z b), u32, dot2(a.i16 + 2 * i, b.i16 + 2 * i))
LANEWISE(__v8di, maddubs, (Z a, Z b), i16, saturate16(dot2(a.u8 + 2 * i, b.i8 + 2 * i)))
LANEWISE(__v8di, abs8, (Z a), u8, a.i8[i] < 0 ? -a.i8[i] : a.i8[i])

LANEWISE(__v8di, cvtne2, (Z a, Z b), u16, to_bf16(i < 16 ? b.f32[i] : a.f32[i - 16]))
LANEWISE(__v8di, cvtepi8, (X a), u32, a.i8[i])
LANEWISE(__v8di, cvtepu16, (Y a), u32, a.u16[i])
LANEWISE(__v8di, cvtps, (Z a), u32, _mm_cvtss_si32(_mm_set_ss(a.f32[i])))
LANEWISE(__v16sf, cvtph, (Y a), f32, _cvtsh_ss(a.u16[i]))
LANEWISE(__v4di, to_ph, (Z a, int), u16, _cvtss_sh(a.f32[i], 0))

LANEWISE(__v16sf, permute32, (Z index, Z a), u32, a.u32[index.u32[i] % 16])
LANEWISE(__v8di, permute16, (uint32_t mask, Z index, Z a), u16,
         mask >> i & 1 ? a.u16[index.u16[i] % 32] : 0)
LANEWISE(__v8di, permute8, (Z a, Z index, Z b), u8, (index.u8[i] & 64 ? b : a).u8[index.u8[i] % 64])
LANEWISE(__v8di, shuffle8, (Z a, Z b), u8, b.i8[i] < 0 ? 0 : a.u8[i / 16 * 16 + b.u8[i] % 16])
LANEWISE(__v8di, shuffle128, (Z a, Z b, int picks), u32,
         (i < 8 ? a : b).u32[(picks >> i / 4 * 2 & 3) * 4 + i % 4])
LANEWISE(__v8di, unpack32, (int high, Z a, Z b), u32,
         (i % 2 ? b : a).u32[i / 4 * 4 + 2 * high + i % 4 / 2])
LANEWISE(__v8di, unpack64, (int high, Z a, Z b), u64, (i % 2 ? b : a).u64[i / 2 * 2 + high])
LANEWISE(__v4di, half, (Z a, int which), u64, a.u64[4 * which + i])
// The upper half is undefined, so nothing may rely on it.
LANEWISE(__v8di, widen256, (Y a), u64, i < 4 ? a.u64[i] : 0xDEADBEEFDEADBEEF)
LANEWISE(__v8di, keep8, (uint64_t mask, Z a), u8, mask >> i & 1 ? a.u8[i] : 0)
template <class V>
LANEWISE(V, load8, (uint64_t mask, const void* from), u8,
         mask >> i & 1 ? static_cast<const volatile uint8_t*>(from)[i] : 0)

inline uint64_t test8(Z a, Z b) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= uint64_t{(a.u8[i] & b.u8[i]) != 0} << i;
  return mask;
}

// As on the processor, a thread that has not configured its tiles dies when it uses one.
inline thread_local bool configured;
inline thread_local Z tiles[8][16];

inline Z* tile(int number) {
  if (!configured) abort();
  return tiles[number];
}

inline void configure(const void* from) {
  uint8_t whole[64] = {1};
  for (int i = 0; i < 8; ++i) whole[16 + 2 * i] = 64, whole[48 + i] = 16;
  if (memcmp(from, whole, 64)) abort();  // Only whole tiles are emulated.
  configured = true;
  for (auto& rows : tiles)
    for (Z& row : rows) row = Z();
}

inline void load_tile(int number, const void* from, int64_t stride) {
  for (int r = 0; r < 16; ++r) memcpy(tile(number)[r].u8, (const char*)from + r * stride, 64);
}

inline void store_tile(int number, void* to, int64_t stride) {
  for (int r = 0; r < 16; ++r) memcpy((char*)to + r * stride, tile(number)[r].u8, 64);
}

template <bool Bf16>
__attribute__((noinline, optimize("O2"))) void multiply_tiles(int sum, int left, int right) {
  if (sum == left || sum == right || left == right) abort();
  Z *c = tile(sum), *a = tile(left), *b = tile(right);
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; ++n)
        if (Bf16) c[m].f32[n] = dot_bf16(c[m].f32[n], a[m].u16 + 2 * k, b[k].u16 + 2 * n);
        else c[m].u32[n] += dot4(a[m].i8 + 4 * k, b[k].u8 + 4 * n);
}

}  // namespace emulated

#if EMULATED == ALDER_LAKE
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#define _mm256_dpwssd_avx_epi32 emulated::dpwssd
#else
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#define _mm512_madd_epi16 emulated::madd
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_abs_epi8 emulated::abs8
#define _mm512_cvtepi8_epi32 emulated::cvtepi8
#define _mm512_cvtepu16_epi32 emulated::cvtepu16
#define _mm512_cvtps_epi32 emulated::cvtps
#define _mm512_cvtph_ps emulated::cvtph
#define _mm512_cvtps_ph emulated::to_ph
#define _mm512_permutexvar_ps emulated::permute32
#define _mm512_permutexvar_epi16(index, a) emulated::permute16(~0u, index, a)
#define _mm512_maskz_permutexvar_epi16 emulated::permute16
#define _mm512_shuffle_epi8 emulated::shuffle8
#define _mm512_shuffle_i32x4 emulated::shuffle128
#define _mm512_unpacklo_epi32(a, b) emulated::unpack32(0, a, b)
#define _mm512_unpackhi_epi32(a, b) emulated::unpack32(1, a, b)
#define _mm512_unpacklo_epi64(a, b) emulated::unpack64(0, a, b)
#define _mm512_unpackhi_epi64(a, b) emulated::unpack64(1, a, b)
#define _mm512_extracti64x4_epi64 emulated::half
#define _mm512_castsi256_si512 emulated::widen256
#define _mm512_maskz_mov_epi8 emulated::keep8
#define _mm512_test_epi8_mask emulated::test8
#define _mm512_maskz_loadu_epi8 emulated::load8<__v8di>
#define _mm256_maskz_loadu_epi8 emulated::load8<__v4di>
#define _mm_maskz_loadu_epi8 emulated::load8<__v2di>
#endif

#if EMULATED == SAPPHIRE_RAPIDS
#define __AVX512VNNI__ 1
#define __AVX512VBMI__ 1
#define __AVX512BF16__ 1
#define __AMX_BF16__ 1
#define __AMX_INT8__ 1
#define _mm512_dpbusd_epi32 emulated::dpbusd512
#define _mm512_dpwssd_epi32 emulated::dpwssd512
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_cvtne2ps_pbh emulated::cvtne2
#define _mm512_permutex2var_epi8 emulated::permute8
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#define _tile_loadconfig emulated::configure
#define _tile_release() (emulated::configured = false)
#define _tile_loadd emulated::load_tile
#define _tile_stream_loadd emulated::load_tile
#define _tile_stored emulated::store_tile
#define _tile_zero(number) memset(emulated::tile(number)->u8, 0, sizeof *emulated::tiles)
#define _tile_dpbf16ps emulated::multiply_tiles<true>
#define _tile_dpbsud emulated::multiply_tiles<false>
#define syscall(number, request, feature) (request != 0x1023 || feature != 18)
#endif
