// The Adam update and the move of a weight. `Real` is float, or a vector of floats.
#pragma once

#include "common/portability.h"

namespace altopt {

ALTOPT_INLINE float square_root(float value) { return sqrtf(value); }

struct Gains {
  float first, second;  // 1 - beta
  float eps, correction;
};

// Advances the moments and returns the direction. An entry whose square is not finite keeps its moments, gives zero
// and clears `usable` (a bool, or a vector mask). For vectors, include cpu/simd.h first.
template <class Real, class Mask>
ALTOPT_INLINE Real adam_direction(Real grad, Real& m, Real& v, const Gains& gains, Mask& usable) {
  const Real square = grad * grad;
  const auto finite = square <= kLargestFloat;
  m += gains.first * (finite ? grad - m : Real{});  // A choice against zero is one instruction, and a blend is more.
  v += gains.second * (finite ? square - v : Real{});
  usable &= finite;
  const Real denominator = square_root(v) + gains.eps;
  return (finite & (denominator > 0.0f)) ? gains.correction * m / denominator : Real{};
}

// SGD's counterpart.
template <class Real, class Mask>
ALTOPT_INLINE Real sgd_direction(Real grad, Mask& usable) {
  const auto finite = grad * grad <= kLargestFloat;
  usable &= finite;
  return finite ? grad : Real{};
}

template <class Real>
ALTOPT_INLINE Real moved_weight(Real weight, Real direction, float lr, float keep) {
  return (weight - lr * direction) * keep;
}

}  // namespace altopt
