// Vectors as wide as the instruction set this file is compiled for. Operators, comparisons and `?:` work on them.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <algorithm>

#include "common/storage.h"

namespace altopt {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// A loop that is unrolled whole, so that the arrays it indexes can live in registers.
#define ALTOPT_EACH(count, index) _Pragma("GCC unroll 48") for (int index = 0; index < (count); ++index)

template <class Vector>
ALTOPT_INLINE Vector load_raw(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
ALTOPT_INLINE void store_raw(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

constexpr int kCacheLine = 64;

// The address of an element that need not exist, for which pointer arithmetic is undefined.
template <class Element>
ALTOPT_INLINE const Element* address_of(const Element* base, int64_t index) {
  return reinterpret_cast<const Element*>(reinterpret_cast<uintptr_t>(base) + index * sizeof(Element));
}

template <int CacheLevel = 2, class Element>
ALTOPT_INLINE void prefetch(const Element* base, int64_t index) {
  __builtin_prefetch(address_of(base, index), 0, 4 - CacheLevel);
}

ALTOPT_INLINE size_t element_size(int64_t dtype) { return dtype == kFloat32 ? 4 : 2; }

ALTOPT_INLINE Floats broadcast(float value) { return value - Floats{}; }

ALTOPT_INLINE Words lane_indices() {
  constexpr uint32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_raw<Words>(indices);
}

ALTOPT_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = sqrtf(x[lane]);
  return x;
#endif
}

#if defined(__AVX512F__)
ALTOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__AVX2__)
ALTOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#endif

ALTOPT_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7FFFFFFFu); }

// `y` where either is a NaN.
ALTOPT_INLINE Floats larger(Floats x, Floats y) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, x, y);
#elif defined(__AVX2__)
  return _mm256_max_ps(x, y);
#elif defined(__SSE2__)
  return _mm_max_ps(x, y);
#else
  return x > y ? x : y;
#endif
}

// The larger of |x| and `y`, which is not negative. Neither is a NaN.
ALTOPT_INLINE Floats larger_magnitude(Floats x, Floats y) {
#if defined(__AVX512F__)
  return _mm512_maskz_range_ps(0xFFFF, x, y, 0b1011);
#else
  return larger(absolute(x), y);
#endif
}

ALTOPT_INLINE float largest_lane(Floats x) {
#if defined(__AVX512F__)
  const __m256 eight =
      _mm256_max_ps(_mm512_maskz_extractf32x8_ps(0xFF, x, 0), _mm512_maskz_extractf32x8_ps(0xFF, x, 1));
#elif defined(__AVX2__)
  const __m256 eight = x;
#endif
#if defined(__AVX2__)
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  four = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
#else
  return std::max(std::max(x[0], x[1]), std::max(x[2], x[3]));
#endif
}

ALTOPT_INLINE float sum_of_lanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  memcpy(parts, &x, sizeof x);
  for (int part = 1; part < kLanes / 4; ++part) parts[0] += parts[part];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

ALTOPT_INLINE bool all_lanes(Ints mask) {
  int32_t all = -1;
  for (int lane = 0; lane < kLanes; ++lane) all &= mask[lane];
  return all != 0;
}

// The vector forms of `widen`, `store` and `store_weight` in common/storage.h.

ALTOPT_INLINE Floats load(const float* from) { return load_raw<Floats>(from); }
ALTOPT_INLINE Floats load(const Bfloat16* from) {
#if defined(__AVX512F__)
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load_raw<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(load_raw<__m128i>(from))) << 16);
#else
  return Floats(__builtin_convertvector(load_raw<Halves>(from), Words) << 16);
#endif
}
ALTOPT_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load_raw<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_raw<__m128i>(from));
#else
  Floats x{};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = widen(from[lane]);
  return x;
#endif
}

ALTOPT_INLINE void store_high_halves(Bfloat16* out, Floats x, Words carry) {
  const Words halves = x != x ? Words{} + 0x7FC0u : (Words(x) + carry) >> 16;
#if defined(__AVX512F__)
  store_raw(out, _mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(halves)));
#elif defined(__AVX2__)
  const __m256i both = __m256i(halves);
  store_raw(out, _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  store_raw(out, __builtin_convertvector(halves, Halves));
#endif
}

ALTOPT_INLINE void store(float* out, Floats x) { store_raw(out, x); }
ALTOPT_INLINE void store(Bfloat16* out, Floats x) { store_high_halves(out, x, nearest_carry(Words(x))); }
ALTOPT_INLINE void store(Float16* out, Floats x) {
#if defined(__AVX512F__)
  store_raw(out, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store_raw(out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int lane = 0; lane < kLanes; ++lane) store(out + lane, x[lane]);
#endif
}

ALTOPT_INLINE void store_weight(float* out, Floats x, bool, Words) { store(out, x); }
ALTOPT_INLINE void store_weight(Bfloat16* out, Floats x, bool stochastic, Words noise) {
  store_high_halves(out, x, stochastic ? noise & 0xFFFFu : nearest_carry(Words(x)));
}
ALTOPT_INLINE void store_weight(Float16* out, Floats x, bool stochastic, Words noise) {
  store(out, fit_float16(x, stochastic, noise));
}

}  // namespace altopt
