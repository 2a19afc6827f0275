// The limit on the growth of GaLore's residual; altopt/kernels/reference/residual.py is the oracle.
#pragma once

#include "common/portability.h"

namespace altopt {

// As in altopt/kernels/jobs/residual.py.
constexpr float kNormEps = 1e-8f;
constexpr double kGrowthLimit = 1.01;

// Returns the factor on one matrix's residual, and advances `last_norm`.
ALTOPT_INLINE float limit_growth(const double* sums, double negligible, float& last_norm) {
  const double norm = sqrt(sums[0]), ceiling = kGrowthLimit * last_norm;
  const double limit = ceiling > 0 && norm > ceiling ? ceiling / norm : 1.0;
  const float limited = float(norm * limit);
  // A stored norm near zero would switch the residual off for good.
  if (sqrt(sums[1]) > negligible * sqrt(sums[2]) && is_finite(limited)) last_norm = limited;
  return float(limit);
}

}  // namespace altopt
