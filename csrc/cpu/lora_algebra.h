// The fp64 linear algebra of the LoRA step, on fp32 factors that are wide (rank × length) or tall (length × rank).
//
// Small matrices are padded to `padded(rank)` both ways, and buffers have `kSlack` spare elements, so the products
// run on whole blocks. What they compute in the padding is never used.
#pragma once

#include <algorithm>

#include "cpu/simd.h"
#include "common/lora.h"

namespace altopt {

constexpr int kDoubleLanes = kLanes / 2;
constexpr int kBlockRows = 4;
constexpr int kTileSize = 2048;  // Doubles: a tile stays in the first-level cache.
constexpr int kSlack = 4 * kMaxRank;

using Doubles = double __attribute__((vector_size(8 * kDoubleLanes)));
using FewFloats = float __attribute__((vector_size(4 * kDoubleLanes)));

inline int64_t padded(int64_t rank) {
  constexpr int kUnit = std::max(kDoubleLanes, kBlockRows);
  return ceil_div(rank, kUnit) * kUnit;
}

ALTOPT_INLINE Doubles load_doubles(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xFF, load_raw<__m256>(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(load_raw<__m128>(from));
#else
  return __builtin_convertvector(load_raw<FewFloats>(from), Doubles);
#endif
}

ALTOPT_INLINE void store_floats(float* to, Doubles x) { store_raw(to, __builtin_convertvector(x, FewFloats)); }

ALTOPT_INLINE void to_doubles(const float* from, int64_t count, double* to) {
  int64_t index = 0;
  for (; index + kDoubleLanes <= count; index += kDoubleLanes) store_raw(to + index, load_doubles(from + index));
  for (; index < count; ++index) to[index] = from[index];
}

// The memory of the next pair, which loops fetch a line at a time while they keep the arithmetic units busy.
class Prefetcher {
 public:
  // Called once in each turn of a loop.
  struct Lines {
    const char* next;
    int64_t stride;

    ALTOPT_INLINE void fetch() {
      __builtin_prefetch(next, 0, 2);
      next += stride;
    }
  };

  // A higher rank takes more turns for each line, so it fetches more slowly, over all of its work.
  explicit Prefetcher(int64_t rank = 1) : stride_(std::clamp<int64_t>(640 / rank, 4, 64)) {}

  void add(const void* start, int64_t bytes) {
    if (bytes <= kMostBytes) ranges_[count_++] = {static_cast<const char*>(start), bytes};
  }

  // The lines for a loop of so many turns; when all is fetched, a line that is at hand.
  ALTOPT_INLINE Lines take(int64_t turns) {
    if (current_ == count_) return {reinterpret_cast<const char*>(this), 0};
    Range& range = ranges_[current_];
    const Lines lines{range.next, stride_};
    range.next += turns * stride_;
    if ((range.bytes -= turns * stride_) <= 0) ++current_;
    return lines;
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 20;
  struct Range {
    const char* next;
    int64_t bytes;
  } ranges_[8];
  int64_t stride_;
  int count_ = 0, current_ = 0;
};

struct Strided {
  const double* data;
  int64_t row_stride, depth_stride;
};

// Hands `sink(row, column, sum)` each vector of a block of `left · right`, row by row.
template <int Vectors, class Sink>
ALTOPT_INLINE void product_block(Strided left, const double* right, int64_t right_stride, int64_t depth,
                                 Prefetcher& ahead, const Sink& sink) {
  Doubles sums[kBlockRows][Vectors] = {};
  Prefetcher::Lines lines = ahead.take(depth);
  for (int64_t inner = 0; inner < depth; ++inner) {
    lines.fetch();
#pragma GCC unroll 4
    for (int row = 0; row < kBlockRows; ++row) {
      const double scalar = left.data[row * left.row_stride + inner * left.depth_stride];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] += scalar * load_raw<Doubles>(right + inner * right_stride + vector * kDoubleLanes);
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kBlockRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) sink(row, vector * kDoubleLanes, sums[row][vector]);
  }
}

// The same for `kBlockRows` rows of `columns` columns, from the last block to the first.
template <class Sink>
ALTOPT_INLINE void product_rows(Strided left, const double* right, int64_t right_stride, int64_t depth,
                                int64_t columns, Prefetcher& ahead, const Sink& sink) {
  int64_t first = ceil_div(columns, kDoubleLanes) * kDoubleLanes;
  const auto shifted = [&](int row, int column, Doubles sum) { sink(row, first + column, sum); };
  while (first >= 2 * kDoubleLanes) {
    first -= 2 * kDoubleLanes;
    product_block<2>(left, right + first, right_stride, depth, ahead, shifted);
  }
  if (first) {
    first = 0;
    product_block<1>(left, right, right_stride, depth, ahead, shifted);
  }
}

// The two Gram functions add to the lower triangle of `gram`.
inline void add_tall_gram(const float* factor, int64_t rank, int64_t length, double* tile, double* gram,
                          Prefetcher& ahead) {
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank, 32);
  for (int64_t first = 0; first < length; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, length - first);
    to_doubles(factor + first * rank, rows * rank, tile);
    for (int64_t top = 0; top < rank; top += kBlockRows) {
      product_rows({tile + top, 1, rank}, tile, rank, rows, top + kBlockRows, ahead,
                   [&](int row, int64_t column, Doubles sum) {
                     double* entry = gram + (top + row) * stride + column;
                     store_raw(entry, load_raw<Doubles>(entry) + sum);
                   });
    }
  }
}

template <int Size, bool Diagonal>
ALTOPT_INLINE void add_dot_products(const float* factor, int64_t rank, int64_t length, int64_t top, int64_t left,
                                    double* gram, Prefetcher& ahead) {
  const float *rows[Size], *columns[Size];
  for (int index = 0; index < Size; ++index) {
    rows[index] = factor + std::min(top + index, rank - 1) * length;
    columns[index] = Diagonal ? rows[index] : factor + std::min(left + index, rank - 1) * length;
  }
  Doubles sums[Size][Size] = {};
  const int64_t whole = length - length % kDoubleLanes;
  Prefetcher::Lines lines = ahead.take(whole / kDoubleLanes);
  for (int64_t at = 0; at < whole; at += kDoubleLanes) {
    lines.fetch();
#pragma GCC unroll 4
    for (int row = 0; row < Size; ++row) {
#pragma GCC unroll 4
      for (int column = 0; column < (Diagonal ? row + 1 : Size); ++column) {
        sums[row][column] += load_doubles(rows[row] + at) * load_doubles(columns[column] + at);
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < Size; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < (Diagonal ? row + 1 : Size); ++column) {
      double sum = 0;
      for (int lane = 0; lane < kDoubleLanes; ++lane) sum += sums[row][column][lane];
      for (int64_t at = whole; at < length; ++at) sum += double(rows[row][at]) * columns[column][at];
      gram[(top + row) * padded(rank) + left + column] += sum;
    }
  }
}

inline void add_wide_gram(const float* factor, int64_t rank, int64_t length, double* gram, Prefetcher& ahead) {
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
inline bool invert(const double* gram, int64_t rank, double damping, double* __restrict inverse) {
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
      for (int64_t column = 0; column < stride; column += kDoubleLanes) {
        const Doubles change = weight * load_raw<Doubles>(pivot_row + column);
        store_raw(entries + column, load_raw<Doubles>(entries + column) - change);
      }
      entries[pivot] = -weight * reciprocal;
    }
  }
  return sound;
}

// out = inverse · grad
inline void solve_wide(const double* inverse, const float* grad, int64_t rank, int64_t length, double* tile,
                       float* out, Prefetcher& ahead) {
  const int64_t stride = padded(rank), width = std::max<int64_t>(kTileSize / stride / 16, 2) * 16;
  for (int64_t first = 0; first < length; first += width) {
    const int64_t columns = std::min(width, length - first);
    for (int64_t row = 0; row < rank; ++row) to_doubles(grad + row * length + first, columns, tile + row * width);
    for (int64_t top = 0; top < rank; top += kBlockRows) {
      product_rows({inverse + top * stride, stride, 1}, tile, width, rank, columns, ahead,
                   [&](int row, int64_t column, Doubles sum) {
                     if (top + row >= rank) return;
                     float* to = out + (top + row) * length + first + column;
                     if (column + kDoubleLanes <= columns) return store_floats(to, sum);
                     for (int lane = 0; column + lane < columns; ++lane) to[lane] = float(sum[lane]);
                   });
    }
  }
}

// out = grad · inverse. A row's last vector spills into later rows, which are written after it.
inline void solve_tall(const double* inverse, const float* grad, int64_t rank, int64_t length, double* tile,
                       float* out, Prefetcher& ahead) {
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank / kBlockRows, 8) * kBlockRows;
  for (int64_t first = 0; first < length; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, length - first);
    to_doubles(grad + first * rank, rows * rank, tile);
    for (int64_t top = 0; top < rows; top += kBlockRows) {
      product_rows({tile + top * rank, rank, 1}, inverse, stride, rank, rank, ahead,
                   [&](int row, int64_t column, Doubles sum) {
                     store_floats(out + (first + top + row) * rank + column, sum);
                   });
    }
  }
}

}  // namespace altopt
