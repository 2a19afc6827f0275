// The records and rules of the LoRA step. altopt/kernels/lora/spec.py says what the fields mean.
#pragma once

#include "common/random.h"
#include "common/records.h"

namespace altopt {

constexpr int kMaxRank = 256;
constexpr double kSmallestPivot = 1e-12;
constexpr double kRescueDamping = 1e-6;

enum Side : int { kSideA = 0, kSideB = 1 };

struct FactorRecord {
  void* weight;
  const void* grad;  // Null if the factor is frozen.
  float *m, *v;      // Null for SGD.
  int64_t* steps;    // For packed experts, in place of seed.step.
  const float* corrections;  // For packed experts, in place of adam.correction. May be null.
  int64_t length;            // The long side: `in` for A, `out` for B.
  int64_t weight_dtype, grad_dtype;
  Seed seed;
  Coefficients adam;
  Move move;

  ALTOPT_INLINE int64_t step_of(int64_t expert) const { return steps ? steps[expert] : seed.step; }

  ALTOPT_INLINE Gains gains_of(int64_t expert) const {
    Gains gains = adam.gains();
    if (corrections) gains.correction = corrections[expert];
    return gains;
  }
};

// Where one expert's `size` elements lie in a factor's tensors: A's as (rank, length), B's as (length, rank).
struct ExpertSpan {
  int64_t start, spacing, size;

  ALTOPT_INLINE int64_t at(int64_t index) const { return start + index * spacing; }
};

struct PairRecord {
  FactorRecord factors[2];
  int32_t* skipped;  // One for each factor.
  double* scratch;   // GPUs only.
  int64_t rank, experts, interleaved, simultaneous, preconditioned;
  double damping;

  ALTOPT_INLINE ExpertSpan span(int side, int64_t expert) const {
    const int64_t size = rank * factors[side].length;
    return side == kSideB && interleaved ? ExpertSpan{expert, experts, size} : ExpertSpan{expert * size, 1, size};
  }
};

ALTOPT_INLINE bool is_sound_pivot(double pivot, double diagonal) { return pivot > kSmallestPivot * diagonal; }

ALTOPT_INLINE double raised_damping(double damping, double largest) {
  return damping + kRescueDamping * (largest > 0 ? largest : 1);
}

}  // namespace altopt
