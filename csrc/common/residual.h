// The limit on the growth of GaLore's residual; altopt/kernels/residual/reference.py is the oracle.
#pragma once

#include "common/records.h"

namespace altopt {

// As in altopt/kernels/residual/spec.py.
constexpr float kNormEps = 1e-8f;

// Returns the factor on one matrix's residual, and advances its last norm.
ALTOPT_INLINE float limit_growth(const ResidualRecord& job, int64_t matrix) {
  const double* sums = job.sums + 3 * matrix;
  float& last_norm = job.last_norm[matrix];
  const double norm = sqrt(sums[0]), ceiling = job.growth_limit * last_norm;
  const double limit = ceiling > 0 && norm > ceiling ? ceiling / norm : 1.0;
  const float limited = float(norm * limit);
  // A stored norm near zero would switch the residual off for good.
  if (sqrt(sums[1]) > job.negligible * sqrt(sums[2]) && is_finite(limited)) last_norm = limited;
  return float(limit);
}

}  // namespace altopt
