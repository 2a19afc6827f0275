// Between bytes in memory and the 32-bit lanes of vectors.
#pragma once

#include "cpu/simd.h"

namespace altopt {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

// Each byte in a lane of its own, extended by its sign or by zeros.
template <bool Signed>
ALTOPT_INLINE Words load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  const __m128i bytes = load_raw<__m128i>(from);
  return Words(Signed ? _mm512_maskz_cvtepi8_epi32(0xFFFF, bytes) : _mm512_maskz_cvtepu8_epi32(0xFFFF, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return Words(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Words lanes{};
  ALTOPT_EACH(4, at) lanes[at] = Signed ? uint32_t(int8_t(from[at])) : from[at];
  return lanes;
#endif
}

// The bits of each lane of four vectors, as an integer that is clamped to a byte, in the order of `store_packed`.
template <bool Signed, class Vector>
ALTOPT_INLINE SignedBytes packed_saturated(const Vector* x) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_packs_epi32(__m512i(x[0]), __m512i(x[1]));
  const __m512i high = _mm512_packs_epi32(__m512i(x[2]), __m512i(x[3]));
  return SignedBytes(Signed ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high));
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]));
  return SignedBytes(Signed ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high));
#else
  const Ints least = Ints{} + (Signed ? -128 : 0), most = least + 255;
  Words bytes{};
  ALTOPT_EACH(4, at) {
    const Ints lanes = Ints(x[at]);
    bytes |= (Words(lanes < least ? least : lanes > most ? most : lanes) & 0xFFu) << 8 * at;
  }
  return SignedBytes(bytes);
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
