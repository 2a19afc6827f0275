// The 8-bit code maps, by arithmetic; altopt/kernels/reference/codec.py is the oracle.
//
// A level counts magnitudes up from zero. The top decade has 64 cells (signed) or 128, each lower one half as many,
// and a level is the middle of its cell.
#pragma once

#include "common/portability.h"

namespace altopt {

constexpr int kSignedZero = 127;

template <bool Signed>
struct CodeMap {
  static constexpr int kTop = Signed ? 128 : 255;  // The level of 1.
  static constexpr float kTopCells = Signed ? 64 : 128;
  static constexpr float kShift = Signed ? 0 : 1;  // A decade of n cells starts at level n - kShift.
  static constexpr float kLowest = Signed ? 5.5e-7f : 3.25e-7f;

  static ALTOPT_INLINE float magnitude(int level) {
    // As a float, the exponent tells the decade and the mantissa the place in it.
    const uint32_t bits = bit_cast<uint32_t>(level + (kShift + 0.5f));
    const uint32_t down = (bit_cast<uint32_t>(kTopCells) >> 23) - (bits >> 23);
    const float place = bit_cast<float>((bits & 0x7FFFFFu) | 0x3F800000u) - 1.0f;
    const float decade = (down & 4 ? 1e-4f : 1.0f) * (down & 2 ? 1e-2f : 1.0f) * (down & 1 ? 0.1f : 1.0f);
    return level == 0 ? 0.0f : level == kTop ? 1.0f : decade * (0.1f + 0.9f * place);
  }

  // One of the two levels around `magnitude`, in [0, 1], as `noise`, in [0, 1), picks.
  static ALTOPT_INLINE int level(float magnitude, float noise) {
    float scaled = magnitude, cells = kTopCells;
    if (scaled < 1e-4f) scaled *= 1e4f, cells *= 1.0f / 16;
    if (scaled < 1e-2f) scaled *= 1e2f, cells *= 1.0f / 4;
    if (scaled < 1e-1f) scaled *= 1e1f, cells *= 1.0f / 2;
    const float cell = cells * (scaled - 0.1f) * (1 / 0.9f) - 0.5f;
    const float inside = fminf(fmaxf(cell, 0.0f), cells - 1);
    // In cells of this decade, the next level down is 0.6 away, and the next one up 3, or 0.5 if that is 1.
    const float slope = cell < 0 ? 1 / 0.6f : cells == kTopCells ? 2.0f : 1 / 3.0f;
    const float exact =
        magnitude < kLowest ? magnitude * (1 / kLowest) : cells - kShift + inside + (cell - inside) * slope;
    return int(fminf(exact + noise, float(kTop)));
  }
};

ALTOPT_INLINE float decode_signed(uint8_t code) {
  const float magnitude = CodeMap<true>::magnitude(code < kSignedZero ? kSignedZero - code : code - kSignedZero);
  return code < kSignedZero ? -magnitude : magnitude;
}

ALTOPT_INLINE float decode_unsigned(uint8_t code) { return CodeMap<false>::magnitude(code); }

ALTOPT_INLINE float noise_fraction(uint32_t sixteen_bits) { return (float(sixteen_bits) + 0.5f) * (1.0f / 65536); }

// `inverse` is the reciprocal of the block's absolute maximum. The signed map has no -1.
ALTOPT_INLINE uint8_t encode_signed(float value, float inverse, float noise) {
  const int level = CodeMap<true>::level(fabsf(value) * inverse, noise);
  return value > 0 ? kSignedZero + level : level > kSignedZero ? 0 : kSignedZero - level;
}

// A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
ALTOPT_INLINE uint8_t encode_unsigned(float value, float inverse, float noise) {
  const int level = CodeMap<false>::level(value * inverse, noise);
  return level == 0 && value > 0 ? 1 : level;
}

}  // namespace altopt
