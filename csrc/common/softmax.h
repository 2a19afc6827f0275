// The record and the summary of a row's softmax. altopt/kernels/softmax/spec.py says what the fields mean.
#pragma once

#include "common/storage.h"

namespace altopt {

struct Summary {
  float largest, log_sum, loss, entropy, mean_logit, log_sum_of_squares, is_top;
};

struct SoftmaxRecord {
  void* products;
  const int64_t* targets;
  Summary* summary;
  int64_t dtype, height, width, is_summarised;
  double outer, inner, gain;
};

// Below this a power of e counts as zero. Subnormal gradients would slow the products that read them.
constexpr float kLeastExponent = -80.0f;

// Sums over a row of `s`, each logit less the largest: of exp(s), s·exp(s), exp(s)² and s.
template <class Number>
struct PowerSums {
  Number total{}, weighted{}, squares{}, plain{};

  ALTOPT_INLINE void add(Number shifted, Number power) {
    total += power;
    weighted += power * (shifted < kLeastExponent ? Number{} : shifted);
    squares += power * power;
    plain += shifted;
  }
};

// `chosen` is the target's `s`, if the row has a target.
ALTOPT_INLINE Summary summary_of(const SoftmaxRecord& job, const PowerSums<float>& sums, float largest, bool has_target,
                                 float chosen, bool is_top) {
  const float log_sum = logf(sums.total);
  return {largest,
          log_sum,
          has_target ? log_sum - chosen : 0.0f,
          log_sum - sums.weighted / sums.total,
          sums.plain / float(job.width) + largest * float(job.outer),
          logf(sums.squares) - 2 * log_sum,
          float(has_target && is_top)};
}

}  // namespace altopt
