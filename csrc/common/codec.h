// 8-bit moments; altopt/kernels/codec.py is the oracle and explains the codes.
// `Real` is float and `Bits` is uint32_t, or both are vectors.
#pragma once

#include "common/portability.h"

namespace altopt {

constexpr int kBlockSize = 256;  // So many values share one absolute maximum.
constexpr float kSmallestAbsmax = 0x1p-110f;
constexpr uint32_t kOneBits = 0x3F800000u, kSignBit = 0x80000000u;
constexpr int kDroppedBits = 19;

template <bool Signed>
struct Codec {
  static constexpr float kTop = Signed ? 247 : 63487;
  // The golden ratio and √2, in 65536ths: steps that spread the noise of a block's elements evenly.
  static constexpr uint32_t kNoiseStride = Signed ? 0x9E37u : 0x6A09u;

  // A signed code comes extended by its sign.
  template <class Real, class Bits>
  static ALTOPT_INLINE Real decode(Bits code, float absmax) {
    const Bits level = Signed ? code & 0x7Fu : code;
    const Real magnitude = (bit_cast<Real>((level << kDroppedBits) + kOneBits) - 1.0f) * (absmax * (1 / kTop));
    return Signed ? bit_cast<Real>(bit_cast<Bits>(magnitude) | (code & kSignBit)) : magnitude;
  }

  // An element's noise is its own pattern, the same in every block, XOR the block's key.
  static ALTOPT_INLINE constexpr uint32_t pattern(uint32_t index) { return (index * kNoiseStride & 0xFFFFu) << 3; }

  // The high bits are free, so they take away the bits of 1 in the same addition.
  static ALTOPT_INLINE uint32_t key(uint32_t block_bits) {
    return (Signed ? block_bits & 0xFFFFu : block_bits >> 16) << 3 | -kOneBits;
  }

  // The code without its sign. `scale` is `kTop` over the block's absolute maximum. The noise leaves its three lowest
  // bits clear, so the rounding of `scale` cannot carry the maximum past the top code.
  template <class Real, class Bits>
  static ALTOPT_INLINE Bits level(Real magnitude, float scale, Bits noise) {
    return (bit_cast<Bits>(magnitude * scale + 1.0f) + noise) >> kDroppedBits;
  }
};

}  // namespace altopt
