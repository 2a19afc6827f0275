// Blocks of the LoRA step's small products. `Real`, float or double, is their precision.
//
// Small matrices are padded to `padded(rank)` both ways, and buffers have `kSlack` spare elements, so the products
// run on whole blocks. What they compute in the padding is never used.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/lora_prefetcher.h"
#include "cpu/simd.h"

#include "common/lora.h"

namespace altopt {

constexpr int kBlockRows = kRegisters / 4;  // As many as keep the sums of a block in registers.
constexpr int kSlack = kBlockRows * kMaxRank;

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

// `count` elements as `Real`: where they are if that will do, else in `tile`, where a product may read past their end.
template <class Real>
ALTOPT_INLINE const Real* as_operand(const float* from, int64_t count, bool read_past, Real* tile) {
  if constexpr (std::is_same_v<Real, float>) {
    if (!read_past) return from;
  }
  convert(from, count, tile);
  return tile;
}

template <class Real>
struct Strided {
  const Real* data;
  int64_t row_stride, depth_stride;
};

// Hands `sink(row, column, sum)` each vector of a block of `left · right`, row by row.
template <int Rows, int Vectors, class Real, class Sink>
ALTOPT_INLINE void product_block(Strided<Real> left, const Real* right, int64_t right_stride, int64_t depth,
                                 Prefetcher& ahead, const Sink& sink) {
  Vector<Real> sums[Rows][Vectors];
  ALTOPT_EACH(Rows, row) ALTOPT_EACH(Vectors, vector) sums[row][vector] = Vector<Real>{};
  auto lines = ahead.take<Rows * Vectors>(depth);
  int64_t remaining = depth;
  do {
    lines.fetch();
    Vector<Real> across[Vectors];
    ALTOPT_EACH(Vectors, vector) across[vector] = load_raw<Vector<Real>>(right + vector * kLanesOf<Real>);
    ALTOPT_EACH(Rows, row) {
      const Real scalar = left.data[row * left.row_stride];
      ALTOPT_EACH(Vectors, vector) sums[row][vector] += scalar * across[vector];
    }
    left.data += left.depth_stride;
    right += right_stride;
  } while (--remaining);
  ALTOPT_EACH(Rows, row) ALTOPT_EACH(Vectors, vector) sink(row, vector * kLanesOf<Real>, sums[row][vector]);
}

// The same for `Rows` rows of `columns` columns, from the last block to the first.
template <int Rows, class Real, class Sink>
ALTOPT_INLINE void product_rows(Strided<Real> left, const Real* right, int64_t right_stride, int64_t depth,
                                int64_t columns, Prefetcher& ahead, const Sink& sink) {
  int64_t first = ceil_div(columns, kLanesOf<Real>) * kLanesOf<Real>;
  const auto shifted = [&](int row, int column, Vector<Real> sum) { sink(row, first + column, sum); };
  while (first >= 2 * kLanesOf<Real>) {
    first -= 2 * kLanesOf<Real>;
    product_block<Rows, 2>(left, right + first, right_stride, depth, ahead, shifted);
  }
  if (first) {
    first = 0;
    product_block<Rows, 1>(left, right, right_stride, depth, ahead, shifted);
  }
}

// Calls `body` with the number of rows for blocks that go down the rank.
template <class Body>
ALTOPT_INLINE void with_block_rows(int64_t rank, const Body& body) {
  if (kBlockRows > 4 && rank <= 4) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, kBlockRows>{});
}

// Where several rows of a tall factor fill one vector, blocks would waste most of its lanes. Then this calls `body`
// with the rank as a constant, and returns true.
template <class Real, int Rank = 2, class Body>
ALTOPT_INLINE bool with_narrow_rank(int64_t rank, const Body& body) {
  if constexpr (Rank >= kLanesOf<Real>) {
    return false;
  } else {
    if (rank != Rank) return with_narrow_rank<Real, 2 * Rank>(rank, body);
    body(std::integral_constant<int, Rank>{});
    return true;
  }
}

// Fills each of the rows that `x` holds with its own entry in `Column`.
template <int Rank, int Column, class Vector, int... Lane>
ALTOPT_INLINE Vector spread_column(Vector x, std::integer_sequence<int, Lane...>) {
  return Vector{x[Lane / Rank * Rank + Column]...};
}

// Calls `body(column, spread_column(x))` for each column.
template <int Rank, class Real, int Column = 0, class Body>
ALTOPT_INLINE void for_each_column(Vector<Real> x, const Body& body) {
  body(Column, spread_column<Rank, Column>(x, std::make_integer_sequence<int, kLanesOf<Real>>{}));
  if constexpr (Column + 1 < Rank) for_each_column<Rank, Real, Column + 1>(x, body);
}

}  // namespace altopt
