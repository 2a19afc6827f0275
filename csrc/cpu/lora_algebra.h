// The linear algebra of the LoRA step, on fp32 factors that are wide (rank × length) or tall (length × rank).
// `Real`, float or double, is the precision of the products.
//
// Small matrices are padded to `padded(rank)` both ways, and buffers have `kSlack` spare elements, so the products
// run on whole blocks. What they compute in the padding is never used.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/lora_prefetcher.h"
#include "cpu/simd.h"
#include "common/lora.h"

namespace altopt {

constexpr int kBlockRows = 4;
constexpr int kTileSize = 2048;  // Elements: a tile stays in the first-level cache.
constexpr int kSlack = 4 * kMaxRank;

using Doubles = double __attribute__((vector_size(4 * kLanes)));
using FewFloats = float __attribute__((vector_size(2 * kLanes)));

template <class Real>
constexpr int kLanesOf = 4 * kLanes / sizeof(Real);
template <class Real>
using Vector = std::conditional_t<std::is_same_v<Real, float>, Floats, Doubles>;

inline int64_t padded(int64_t rank) { return ceil_div(rank, kLanes) * kLanes; }

template <class Real>
ALTOPT_INLINE Vector<Real> load_as(const float* from) {
  if constexpr (std::is_same_v<Real, float>) {
    return load(from);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xFF, load_raw<__m256>(from));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(load_raw<__m128>(from));
#else
    return __builtin_convertvector(load_raw<FewFloats>(from), Doubles);
#endif
  }
}

ALTOPT_INLINE void store_floats(float* to, Floats x) { store(to, x); }
ALTOPT_INLINE void store_floats(float* to, Doubles x) { store_raw(to, __builtin_convertvector(x, FewFloats)); }

ALTOPT_INLINE double total(Floats x) { return sum_of_lanes(x); }
ALTOPT_INLINE double total(Doubles x) {
  double sum = 0;
  for (int lane = 0; lane < kLanesOf<double>; ++lane) sum += x[lane];
  return sum;
}

template <class Real>
ALTOPT_INLINE void convert(const float* from, int64_t count, Real* to) {
  int64_t index = 0;
  for (; index + kLanesOf<Real> <= count; index += kLanesOf<Real>) store_raw(to + index, load_as<Real>(from + index));
  for (; index < count; ++index) to[index] = from[index];
}

template <class Real>
struct Strided {
  const Real* data;
  int64_t row_stride, depth_stride;
};

// Hands `sink(row, column, sum)` each vector of a block of `left · right`, row by row.
template <int Vectors, class Real, class Sink>
ALTOPT_INLINE void product_block(Strided<Real> left, const Real* right, int64_t right_stride, int64_t depth,
                                 Prefetcher& ahead, const Sink& sink) {
  Vector<Real> sums[kBlockRows][Vectors] = {};
  Prefetcher::Lines lines = ahead.take(depth);
  for (int64_t inner = 0; inner < depth; ++inner) {
    lines.fetch();
#pragma GCC unroll 4
    for (int row = 0; row < kBlockRows; ++row) {
      const Real scalar = left.data[row * left.row_stride + inner * left.depth_stride];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] += scalar * load_raw<Vector<Real>>(right + inner * right_stride + vector * kLanesOf<Real>);
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kBlockRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) sink(row, vector * kLanesOf<Real>, sums[row][vector]);
  }
}

// The same for `kBlockRows` rows of `columns` columns, from the last block to the first.
template <class Real, class Sink>
ALTOPT_INLINE void product_rows(Strided<Real> left, const Real* right, int64_t right_stride, int64_t depth,
                                int64_t columns, Prefetcher& ahead, const Sink& sink) {
  int64_t first = ceil_div(columns, kLanesOf<Real>) * kLanesOf<Real>;
  const auto shifted = [&](int row, int column, Vector<Real> sum) { sink(row, first + column, sum); };
  while (first >= 2 * kLanesOf<Real>) {
    first -= 2 * kLanesOf<Real>;
    product_block<2>(left, right + first, right_stride, depth, ahead, shifted);
  }
  if (first) {
    first = 0;
    product_block<1>(left, right, right_stride, depth, ahead, shifted);
  }
}

// The two Gram functions add to the lower triangle of `gram`.
template <class Real>
void add_tall_gram(const float* factor, int64_t rank, int64_t length, Real* tile, Real* gram, Prefetcher& ahead) {
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank, 32);
  for (int64_t first = 0; first < length; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, length - first);
    convert(factor + first * rank, rows * rank, tile);
    for (int64_t top = 0; top < rank; top += kBlockRows) {
      product_rows<Real>({tile + top, 1, rank}, tile, rank, rows, top + kBlockRows, ahead,
                         [&](int row, int64_t column, Vector<Real> sum) {
                           Real* entry = gram + (top + row) * stride + column;
                           store_raw(entry, load_raw<Vector<Real>>(entry) + sum);
                         });
    }
  }
}

template <int Size, bool Diagonal, class Real>
ALTOPT_INLINE void add_dot_products(const float* factor, int64_t rank, int64_t length, int64_t top, int64_t left,
                                    Real* gram, Prefetcher& ahead) {
  const float *rows[Size], *columns[Size];
  for (int index = 0; index < Size; ++index) {
    rows[index] = factor + std::min(top + index, rank - 1) * length;
    columns[index] = Diagonal ? rows[index] : factor + std::min(left + index, rank - 1) * length;
  }
  Vector<Real> sums[Size][Size] = {};
  const int64_t whole = length - length % kLanesOf<Real>;
  Prefetcher::Lines lines = ahead.take(whole / kLanesOf<Real>);
  for (int64_t at = 0; at < whole; at += kLanesOf<Real>) {
    lines.fetch();
#pragma GCC unroll 4
    for (int row = 0; row < Size; ++row) {
#pragma GCC unroll 4
      for (int column = 0; column < (Diagonal ? row + 1 : Size); ++column) {
        sums[row][column] += load_as<Real>(rows[row] + at) * load_as<Real>(columns[column] + at);
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < Size; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < (Diagonal ? row + 1 : Size); ++column) {
      Real sum = total(sums[row][column]);
      for (int64_t at = whole; at < length; ++at) sum += Real(rows[row][at]) * columns[column][at];
      gram[(top + row) * padded(rank) + left + column] += sum;
    }
  }
}

template <class Real>
void add_wide_gram(const float* factor, int64_t rank, int64_t length, Real* gram, Prefetcher& ahead) {
  constexpr int kSize = kRegisters >= 32 ? 4 : 2;
  for (int64_t top = 0; top < rank; top += kSize) {
    for (int64_t left = 0; left < top; left += kSize) {
      add_dot_products<kSize, false>(factor, rank, length, top, left, gram, ahead);
    }
    add_dot_products<kSize, true>(factor, rank, length, top, top, gram, ahead);
  }
}

// Inverts `gram + damping·I` by sweeping each pivot in turn; they are those of its Cholesky factorisation, squared.
// Returns whether all were sound.
template <class Real>
bool invert(const Real* gram, int64_t rank, double damping, double* __restrict inverse) {
  const int64_t stride = padded(rank);
  std::fill_n(inverse, stride * stride, 0.0);
  for (int64_t row = 0; row < rank; ++row) {
    for (int64_t column = 0; column < row; ++column) {
      inverse[row * stride + column] = inverse[column * stride + row] = gram[row * stride + column];
    }
    inverse[row * stride + row] = gram[row * stride + row] + damping;
  }
  bool sound = true;
  for (int64_t pivot = 0; pivot < rank; ++pivot) {
    double* pivot_row = inverse + pivot * stride;
    sound &= is_sound_pivot(pivot_row[pivot], gram[pivot * stride + pivot] + damping);
    const double reciprocal = 1 / pivot_row[pivot];
    pivot_row[pivot] = 1;
    for (int64_t column = 0; column < stride; ++column) pivot_row[column] *= reciprocal;
    for (int64_t row = 0; row < rank; ++row) {
      if (row == pivot) continue;
      double* entries = inverse + row * stride;
      const double weight = entries[pivot];
      for (int64_t column = 0; column < stride; column += kLanesOf<double>) {
        const Vector<double> change = weight * load_raw<Vector<double>>(pivot_row + column);
        store_raw(entries + column, load_raw<Vector<double>>(entries + column) - change);
      }
      entries[pivot] = -weight * reciprocal;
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

// out = inverse · grad
template <class Real>
void solve_wide(const Real* inverse, const float* grad, int64_t rank, int64_t length, Real* tile, float* out,
                Prefetcher& ahead) {
  const int64_t stride = padded(rank), width = std::max<int64_t>(kTileSize / stride / 16, 2) * 16;
  for (int64_t first = 0; first < length; first += width) {
    const int64_t columns = std::min(width, length - first);
    for (int64_t row = 0; row < rank; ++row) convert(grad + row * length + first, columns, tile + row * width);
    for (int64_t top = 0; top < rank; top += kBlockRows) {
      product_rows<Real>({inverse + top * stride, stride, 1}, tile, width, rank, columns, ahead,
                         [&](int row, int64_t column, Vector<Real> sum) {
                           if (top + row >= rank) return;
                           float* to = out + (top + row) * length + first + column;
                           if (column + kLanesOf<Real> <= columns) return store_floats(to, sum);
                           for (int lane = 0; column + lane < columns; ++lane) to[lane] = float(sum[lane]);
                         });
    }
  }
}

// out = grad · inverse. A row's last vector spills into later rows, which are written after it.
template <class Real>
void solve_tall(const Real* inverse, const float* grad, int64_t rank, int64_t length, Real* tile, float* out,
                Prefetcher& ahead) {
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank / kBlockRows, 8) * kBlockRows;
  for (int64_t first = 0; first < length; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, length - first);
    convert(grad + first * rank, rows * rank, tile);
    for (int64_t top = 0; top < rows; top += kBlockRows) {
      product_rows<Real>({tile + top * rank, rank, 1}, inverse, stride, rank, rank, ahead,
                         [&](int row, int64_t column, Vector<Real> sum) {
                           store_floats(out + (first + top + row) * rank + column, sum);
                         });
    }
  }
}

}  // namespace altopt
