// The records of the Adam, SGD, momentum and GaLore operations. Each altopt/kernels/*/spec.py says what its fields mean.
#pragma once

#include "common/update.h"

namespace altopt {

struct Seed {
  int64_t position, step, offset;
};

struct Move {
  double lr, keep;
  int64_t stochastic;
};

struct Coefficients {
  double beta1, beta2, eps, correction;

  ALTOPT_INLINE Gains gains() const { return {float(1 - beta1), float(1 - beta2), float(eps), float(correction)}; }
};

struct Moments {
  void *m, *v;
  float *m_absmax, *v_absmax;
};

struct ConvertRecord {
  Moments moments;
  float *m, *v;
  int64_t size;
  Seed seed;
};

struct SgdRecord {
  const void* direction;
  void* weight;
  int32_t* skipped;
  int64_t size, direction_dtype, weight_dtype;
  Seed seed;
  Move move;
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
  Seed seed;
  Coefficients adam;
  Move move;
};

struct MomentumRecord {
  const void* grad;
  void* momentum;
  float* absmax;  // Null with 32 bits.
  void* direction;
  float* norms;
  int32_t* skipped;
  int64_t size, grad_dtype, direction_dtype, bits, nesterov;
  double beta;
  Seed seed;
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

struct ProjectBackRecord {
  Matrices weight;
  Matrices grad;  // With `row_scale`, null unless there is a residual.
  const float* basis;
  const float* direction;
  const float* row_scale;
  ProjectionShape shape;
  int64_t left;  // The element at (row, column) is the weight's (column, row).
  Seed seed;
  Move move;
};

// A slab of a back-projection on the `cuda` backend. Rows run along the weight's memory.
struct SlabRecord {
  Matrices weight;
  Matrices grad, scale;  // Null unless there is a residual. One of the scale's strides is 0.
  const float* update;   // Contiguous.
  int64_t stack, rows, columns;
  int64_t row_step, column_step;  // The strides of the row-major index, on which random bits depend.
  Seed seed;
  Move move;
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
