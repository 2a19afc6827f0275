// Keeping the 8-bit moments that a step left unchanged; altopt/kernels/moments/resting.py is the oracle and says how.
#pragma once

#include "common/codec.h"

namespace altopt {

constexpr float kLargestRatio = 0x1p24f;

// The least `old` times a power of two that is no less than `largest`.
ALTOPT_INLINE float scale_in_octaves(float old, float largest) {
  constexpr uint32_t kMantissa = 0x7FFFFFu;
  const uint32_t start = bit_cast<uint32_t>(old);
  const uint32_t octaves = (bit_cast<uint32_t>(largest) - start + kMantissa) & ~kMantissa;
  return start + octaves > bit_cast<uint32_t>(kLargestFloat) ? kLargestFloat : bit_cast<float>(start + octaves);
}

// Takes the codes of one block from its old scale to its new one.
template <bool Signed>
class Carry {
 public:
  ALTOPT_INLINE Carry(float old, float scale)
      : ratio_(fminf(old / scale, kLargestRatio)), noise_((old > scale ? (1u << kDroppedBits) - 1 : 0) - kOneBits) {}

  ALTOPT_INLINE uint8_t operator()(uint32_t code) const {
    const float magnitude = bit_cast<float>(((Signed ? code & 0x7Fu : code) << kDroppedBits) + kOneBits) - 1.0f;
    const uint32_t level = Codec<Signed>::level(magnitude, ratio_, noise_);
    return Signed ? level | (code & 0x80u) : level | (level == 0);
  }

 private:
  float ratio_;
  uint32_t noise_;
};

}  // namespace altopt
