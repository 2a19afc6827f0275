// The records of the Adam and GaLore operations. altopt/kernels/jobs/ packs them and says what the fields mean.
#pragma once

#include "common/update.h"

namespace altopt {

constexpr int kBlockSize = 256;  // 8-bit moments share one absolute maximum in blocks of this many.

struct Origin {
  int64_t position, step, offset;
};

struct WeightRule {
  double lr, keep;
  int64_t stochastic;
};

struct AdamRecord {
  const void* grad;
  void* target;
  void *m, *v;
  float *m_absmax, *v_absmax;  // Null for fp32 moments.
  const float* grad_scale;     // May be null.
  int32_t* skipped;
  int64_t size, grad_dtype, target_dtype;
  int64_t moves_weight;  // Else `target` is fp32 and receives the direction.
  Origin origin;
  double beta1, beta2, eps, correction;
  WeightRule move;

  ALTOPT_INLINE AdamRule rule() const { return {float(1 - beta1), float(1 - beta2), float(eps), float(correction)}; }
};

// A stack of matrices, oriented so that the projection shortens each row.
struct Matrices {
  void* data;
  int64_t dtype, stack_stride, row_stride, column_stride;
};

struct ProjectionShape {
  int64_t stack, rows, columns, rank;
};

struct ProjectRecord {
  Matrices grad;
  const float* basis;
  float* low_rank;
  float* row_squares;  // May be null.
  ProjectionShape shape;
};

struct ProjectAdamRecord {
  ProjectRecord project;
  AdamRecord adam;
};

struct ProjectBackRecord {
  Matrices weight;
  Matrices grad;  // With `row_scale`, null unless there is a residual.
  const float* basis;
  const float* direction;
  const float* row_scale;
  ProjectionShape shape;
  int64_t left;  // The element at (row, column) is the weight's (column, row).
  Origin origin;
  WeightRule move;
};

struct ResidualRecord {
  const float* low_rank;
  float* direction;
  const float* row_squares;
  float* row_scale;
  double* sums;
  float* last_norm;
  int64_t stack, rows, rank;
  double negligible, growth_limit;
};

}  // namespace altopt
