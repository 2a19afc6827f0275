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

}  // namespace altopt
