// The Adam update and the move of a weight. `Real` is float, or a vector of floats.
#pragma once

#include "common/portability.h"

namespace altopt {

ALTOPT_INLINE float square_root(float value) { return sqrtf(value); }

struct AdamRule {
  float gain1, gain2;  // 1 - beta
  float eps, correction;
};

// Advances the moments and returns the direction. An entry whose square is not finite keeps its moments, gives zero
// and clears `usable` (a bool, or a vector mask). For vectors, include cpu/simd.h first.
template <class Real, class Mask>
ALTOPT_INLINE Real adam_direction(Real grad, Real& m, Real& v, const AdamRule& rule, Mask& usable) {
  const Real square = grad * grad;
  const auto finite = square <= kLargestFloat;
  m = finite ? m + rule.gain1 * (grad - m) : m;
  v = finite ? v + rule.gain2 * (square - v) : v;
  usable &= finite;
  const Real denominator = square_root(v) + rule.eps;
  return (finite & (denominator > 0.0f)) ? rule.correction * m / denominator : Real{};
}

template <class Real>
ALTOPT_INLINE Real moved_weight(Real weight, Real direction, float lr, float keep) {
  return (weight - lr * direction) * keep;
}

}  // namespace altopt
