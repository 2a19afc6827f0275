// The three element types of weights and gradients: widening them to fp32, and rounding back.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "common/portability.h"

namespace altopt {

enum Dtype : int64_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

struct Bfloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

constexpr float kLargestFloat16 = 65504.0f;
constexpr float kSmallestNormalFloat16 = 0x1p-14f;

ALTOPT_INLINE float widen(float value) { return value; }
ALTOPT_INLINE float widen(Bfloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }
ALTOPT_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t shifted = uint32_t(value.bits & 0x7FFFu) << 13;
  const float magnitude =
      shifted >= 0x0F800000u ? bit_cast<float>(shifted | 0x7F800000u) : bit_cast<float>(shifted) * 0x1p112f;
  return value.bits & 0x8000u ? -magnitude : magnitude;
#endif
}

// What to add to fp32 bits before dropping their low half, to round to the nearest bf16, ties to even.
template <class Word>
ALTOPT_INLINE Word nearest_carry(Word bits) {
  return 0x7FFFu + ((bits >> 16) & 1u);
}

// Rounds to nearest. Overflow gives an infinity and a NaN stays one.
ALTOPT_INLINE void store(float* out, float value) { *out = value; }
ALTOPT_INLINE void store(Bfloat16* out, float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  out->bits = value != value ? 0x7FC0u : (bits + nearest_carry(bits)) >> 16;
}
ALTOPT_INLINE void store(Float16* out, float value) {
#ifdef __CUDA_ARCH__
  out->bits = __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFFu;
  uint32_t half;
  if (magnitude >= 0x47800000u) {
    half = magnitude > 0x7F800000u ? 0x7E00u : 0x7C00u;
  } else if (magnitude < 0x38800000u) {  // Subnormal: adding 0.5 leaves it, rounded, in the low bits.
    half = bit_cast<uint32_t>(fabsf(value) + 0.5f) - 0x3F000000u;
  } else {
    half = (magnitude - 0x38000000u + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  }
  out->bits = uint16_t(half | ((bits >> 16) & 0x8000u));
#endif
}

// Brings `value` into fp16's range and, if `stochastic`, rounds it to an fp16 value by the low 13 bits of `noise`.
// `Real` and `Word` are float and uint32_t, or vectors of them. altopt/kernels/update.py is the oracle.
template <class Real, class Word>
ALTOPT_INLINE Real fit_float16(Real value, bool stochastic, Word noise) {
  const Word sign = bit_cast<Word>(value) & 0x80000000u;
  Real magnitude = bit_cast<Real>(bit_cast<Word>(value) ^ sign);
  magnitude = magnitude > kLargestFloat16 ? Real{} + kLargestFloat16 : magnitude;
  if (stochastic) {
    const Real lift = magnitude < kSmallestNormalFloat16 ? Real{} + kSmallestNormalFloat16 : Real{};
    magnitude = bit_cast<Real>((bit_cast<Word>(magnitude + lift) + (noise & 0x1FFFu)) & ~0x1FFFu) - lift;
  }
  return value != value ? value : bit_cast<Real>(bit_cast<Word>(magnitude) | sign);
}

// As `store`, but a 16-bit weight rounds by the low bits of `noise` if `stochastic`, and fp16 saturates.
ALTOPT_INLINE void store_weight(float* out, float value, bool, uint32_t) { *out = value; }
ALTOPT_INLINE void store_weight(Bfloat16* out, float value, bool stochastic, uint32_t noise) {
  if (!stochastic || value != value) return store(out, value);
  out->bits = (bit_cast<uint32_t>(value) + (noise & 0xFFFFu)) >> 16;
}
ALTOPT_INLINE void store_weight(Float16* out, float value, bool stochastic, uint32_t noise) {
  store(out, fit_float16(value, stochastic, noise));
}

// Calls `body` with a value of the element type that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
ALTOPT_INLINE void with_dtype(int64_t dtype, Body&& body) {
  if (dtype == kFloat32) {
    body(float{});
  } else if (dtype == kBfloat16) {
    body(Bfloat16{});
  } else {
    body(Float16{});
  }
}

}  // namespace altopt
