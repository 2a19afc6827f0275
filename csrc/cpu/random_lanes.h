// Random bits for a vector of elements that moves by a fixed stride, which saves multiplications.
#pragma once

#include "cpu/simd.h"

#include "common/random.h"

namespace altopt {

class RandomLanes {
 public:
  ALTOPT_INLINE RandomLanes(uint32_t key, Words elements, uint32_t stride)
      : counter_(elements * kGolden + key), step_(stride * kGolden) {}

  ALTOPT_INLINE Words next() {
    const Words bits = mix_bits(counter_);
    counter_ += step_;
    return bits;
  }

 private:
  Words counter_;
  uint32_t step_;
};

// `moment_noise` for one vector after another. Adding in halves needs no mask.
template <bool First>
class MomentNoise {
 public:
  MomentNoise() = default;
  ALTOPT_INLINE MomentNoise(uint32_t bits, uint32_t first)
      : noise_((moment_noise<First>(bits, first) + moment_noise<First>(0, lane_indices())) & 0xFFFFu) {}

  ALTOPT_INLINE Words next() {
    using PairsOfHalves = uint16_t __attribute__((vector_size(4 * kLanes)));
    const Words noise = noise_;
    noise_ = Words(PairsOfHalves(noise_) + PairsOfHalves(moment_noise<First>(0, Words{} + kLanes)));
    return noise;
  }

 private:
  Words noise_;
};

}  // namespace altopt
