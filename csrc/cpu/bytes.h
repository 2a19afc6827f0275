// Between bytes in memory and the 32-bit lanes of vectors.
#pragma once

#include "cpu/simd.h"

namespace altopt {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

constexpr float kByteBias = 0x1p23f;

// Each byte plus `kByteBias`, which takes no conversion: it is the low byte of that float.
ALTOPT_INLINE Floats load_biased_bytes(const uint8_t* from) {
  const Words bias = Words(broadcast(kByteBias));
#if defined(__AVX512F__)
  return Floats(Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, load_raw<__m128i>(from))) | bias);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_raw<int64_t>(from)))) | bias);
#else
  return Floats(Words{from[0], from[1], from[2], from[3]} | bias);
#endif
}

// The next two make a byte of each lane of four vectors, in an order that only `store_packed` knows.

// The high half of each lane, which must be below 256.
ALTOPT_INLINE Bytes packed_high_halves(const Words (&x)[4]) {
#if defined(__AVX512F__)
  const __m512i order = _mm512_set_epi16(63, 61, 59, 57, 31, 29, 27, 25, 55, 53, 51, 49, 23, 21, 19, 17,  //
                                         47, 45, 43, 41, 15, 13, 11, 9, 39, 37, 35, 33, 7, 5, 3, 1);
  return Bytes(_mm512_packus_epi16(_mm512_permutex2var_epi16(__m512i(x[0]), order, __m512i(x[1])),
                                   _mm512_permutex2var_epi16(__m512i(x[2]), order, __m512i(x[3]))));
#elif defined(__AVX2__)
  return Bytes(_mm256_packus_epi16(_mm256_packs_epi32(__m256i(x[0] >> 16), __m256i(x[1] >> 16)),
                                   _mm256_packs_epi32(__m256i(x[2] >> 16), __m256i(x[3] >> 16))));
#else
  return Bytes(x[0] >> 16 | (x[1] >> 16) << 8 | (x[2] >> 16) << 16 | (x[3] >> 16) << 24);
#endif
}

// Negative, zero or positive, as the bits of each lane are.
ALTOPT_INLINE SignedBytes packed_signs(const Floats* x) {
#if defined(__AVX512F__)
  return SignedBytes(_mm512_packs_epi16(_mm512_packs_epi32(__m512i(x[0]), __m512i(x[1])),
                                        _mm512_packs_epi32(__m512i(x[2]), __m512i(x[3]))));
#elif defined(__AVX2__)
  return SignedBytes(_mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                        _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]))));
#else
  Words signs{};
  ALTOPT_EACH(4, at) signs |= ((Words(Ints(x[at]) < 0) & 0x80u) | (Words(Ints(x[at]) > 0) & 1u)) << 8 * at;
  return SignedBytes(signs);
#endif
}

ALTOPT_INLINE void store_packed(uint8_t* out, Bytes bytes) {
#if defined(__AVX512F__)
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  store_raw(out, _mm512_maskz_permutexvar_epi32(0xFFFF, __m512i(order), __m512i(bytes)));
#elif defined(__AVX2__)
  store_raw(out, _mm256_permutevar8x32_epi32(__m256i(bytes), __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  ALTOPT_EACH(16, at) out[at] = bytes[at % 4 * 4 + at / 4];
#endif
}

}  // namespace altopt
