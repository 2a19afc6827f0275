// Inverting a damped Gram matrix, and bounding its condition. Both read only its lower triangle.
#pragma once

#include "cpu/lora_blocks.h"

namespace altopt {

// Inverts `gram + damping·I` by sweeping each pivot in turn; they are those of its Cholesky factorisation, squared.
// Returns whether all were sound.
template <class Real>
bool invert(const Real* gram, int64_t rank, double damping, double* __restrict inverse) {
  const int64_t stride = padded(rank);
  const auto lower = [&](int64_t row, int64_t column) -> double& {
    return inverse[std::max(row, column) * stride + std::min(row, column)];
  };
  std::fill_n(inverse, stride * stride, 0.0);
  for (int64_t row = 0; row < rank; ++row) {
    std::copy_n(gram + row * stride, row + 1, inverse + row * stride);
    lower(row, row) += damping;
  }
  bool sound = true;
  double swept[kMaxRank];
  std::fill_n(swept, stride, 0.0);
  // A sweep keeps the matrix symmetric, and all of them leave the inverse negated.
  for (int64_t pivot = 0; pivot < rank; ++pivot) {
    for (int64_t row = 0; row < rank; ++row) swept[row] = lower(row, pivot);
    sound &= is_sound_pivot(swept[pivot], gram[pivot * stride + pivot] + damping);
    const double reciprocal = 1 / swept[pivot];
    for (int64_t row = 0; row < rank; ++row) {
      double* entries = inverse + row * stride;
      const double weight = swept[row] * reciprocal;
      for (int64_t column = 0; column <= row; column += kLanesOf<double>) {
        store_raw(entries + column, load_raw<Doubles>(entries + column) - weight * load_raw<Doubles>(swept + column));
      }
    }
    for (int64_t row = 0; row < rank; ++row) lower(row, pivot) = swept[row] * reciprocal;
    lower(pivot, pivot) = -reciprocal;
  }
  for (int64_t row = 0; row < rank; ++row) {
    for (int64_t column = 0; column <= row; ++column) {
      inverse[column * stride + row] = inverse[row * stride + column] = -inverse[row * stride + column];
    }
  }
  return sound;
}

// The largest sum of magnitudes in a row of a symmetric matrix, from its lower triangle. NaN if an entry is.
template <class Real>
double row_norm(const Real* matrix, int64_t rank) {
  const int64_t stride = padded(rank);
  double largest = 0;
  for (int64_t row = 0; row < rank; ++row) {
    double sum = 0;
    for (int64_t column = 0; column < row; ++column) sum += std::abs(matrix[row * stride + column]);
    for (int64_t below = row; below < rank; ++below) sum += std::abs(matrix[below * stride + row]);
    if (sum != sum) return sum;
    largest = std::max(largest, sum);
  }
  return largest;
}

}  // namespace altopt
