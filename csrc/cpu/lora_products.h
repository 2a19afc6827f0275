// The Gram matrix of a factor, and a gradient times an inverse. Both are fp32, and wide (rank × length) or tall.
#pragma once

#include "cpu/lora_blocks.h"

namespace altopt {

constexpr int kTileSize = 2048;  // Elements: a tile stays in the first-level cache.

template <int Rank, class Real>
void add_narrow_gram(const float* factor, int64_t length, Real* gram, Prefetcher& ahead) {
  constexpr int kStep = kLanesOf<Real>;
  Vector<Real> sums[Rank] = {};
  const auto add = [&](Vector<Real> x) {
    for_each_column<Rank, Real>(x, [&](int column, Vector<Real> spread) { sums[column] += spread * x; });
  };
  const int64_t size = Rank * length, whole = size - size % kStep;
  auto lines = ahead.take<2 * Rank>(whole / kStep);
  for (int64_t at = 0; at < whole; at += kStep) {
    lines.fetch();
    add(load_as<Real>(factor + at));
  }
  float rest[kLanes] = {};
  std::copy(factor + whole, factor + size, rest);
  add(load_as<Real>(rest));
  ALTOPT_EACH(Rank, row) ALTOPT_EACH(kStep, lane) gram[row * padded(Rank) + lane % Rank] += sums[row][lane];
}

// The two Gram functions add to the lower triangle of `gram`.
template <class Real>
void add_tall_gram(const float* factor, int64_t rank, int64_t length, Real* tile, Real* gram, Prefetcher& ahead) {
  const auto narrow = [&](auto constant) { add_narrow_gram<constant.value>(factor, length, gram, ahead); };
  if (with_narrow_rank<Real>(rank, narrow)) return;
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank, 32);
  with_block_rows(rank, [&](auto block_rows) {
    for (int64_t first = 0; first < length; first += tile_rows) {
      const int64_t rows = std::min(tile_rows, length - first), after = (length - first - rows) * rank;
      const Real* part = as_operand(factor + first * rank, rows * rank, after < stride - rank, tile);
      for (int64_t top = 0; top < rank; top += block_rows) {
        const auto add = [=](int row, int64_t column, Vector<Real> sum) {
          Real* entry = gram + (top + row) * stride + column;
          store_raw(entry, load_raw<Vector<Real>>(entry) + sum);
        };
        // Four sums cannot hide the latency of a multiply-add, so the two blocks that are one vector wide go together.
        if (block_rows == 4 && kLanesOf<Real> == 8 && top == 0 && rank >= 8) {
          product_block<8, 1, Real>({part, 1, rank}, part, rank, rows, ahead, add);
          top += block_rows;
          continue;
        }
        product_rows<block_rows.value, Real>({part + top, 1, rank}, part, rank, rows, top + block_rows, ahead, add);
      }
    }
  });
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
  auto lines = ahead.take<Diagonal ? Size * (Size + 1) / 2 : Size * Size>(whole / kLanesOf<Real>);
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

// out = inverse · grad, where `out` has spare rows up to a multiple of `kBlockRows`.
template <class Real>
void solve_wide(const Real* inverse, const float* grad, int64_t rank, int64_t length, Real* tile, float* out,
                Prefetcher& ahead) {
  const int64_t stride = padded(rank), width = std::max<int64_t>(kTileSize / stride / 32, 1) * 32;
  with_block_rows(rank, [&](auto block_rows) {
    for (int64_t first = 0; first < length; first += width) {
      const int64_t columns = std::min(width, length - first);
      for (int64_t row = 0; row < rank; ++row) convert(grad + row * length + first, columns, tile + row * width);
      for (int64_t top = 0; top < rank; top += block_rows) {
        float* const to = out + top * length + first;
        const auto multiply = [&](const auto& sink) {
          product_rows<block_rows.value, Real>({inverse + top, 1, stride}, tile, width, rank, columns, ahead, sink);
        };
        if (columns % kLanesOf<Real> == 0) {
          multiply([=](int row, int64_t column, Vector<Real> sum) { store_floats(to + row * length + column, sum); });
          continue;
        }
        multiply([=](int row, int64_t column, Vector<Real> sum) {
          float whole[kLanes];
          store_floats(whole, sum);
          std::copy_n(whole, std::min<int64_t>(kLanesOf<Real>, columns - column), to + row * length + column);
        });
      }
    }
  });
}

template <int Rank, class Real>
void solve_narrow(const Real* inverse, const float* grad, int64_t length, float* out, Prefetcher& ahead) {
  constexpr int kStep = kLanesOf<Real>;
  Vector<Real> rows[Rank];  // Each is repeated along its vector.
  ALTOPT_EACH(Rank, row) ALTOPT_EACH(kStep, lane) rows[row][lane] = inverse[row * padded(Rank) + lane % Rank];
  const auto solve = [&](const float* from, float* to) {
    Vector<Real> sum{};
    for_each_column<Rank, Real>(load_as<Real>(from), [&](int column, Vector<Real> x) { sum += x * rows[column]; });
    store_floats(to, sum);
  };
  const int64_t size = Rank * length, whole = size - size % kStep;
  auto lines = ahead.take<2 * Rank>(whole / kStep);
  for (int64_t at = 0; at < whole; at += kStep) {
    lines.fetch();
    solve(grad + at, out + at);
  }
  float rest[kLanes] = {};
  std::copy(grad + whole, grad + size, rest);
  solve(rest, out + whole);
}

// out = grad · inverse. A row's last vector spills into later rows, which are written after it.
template <class Real>
void solve_tall(const Real* inverse, const float* grad, int64_t rank, int64_t length, Real* tile, float* out,
                Prefetcher& ahead) {
  const auto narrow = [&](auto constant) { solve_narrow<constant.value>(inverse, grad, length, out, ahead); };
  if (with_narrow_rank<Real>(rank, narrow)) return;
  const int64_t stride = padded(rank), tile_rows = std::max<int64_t>(kTileSize / rank / 32, 1) * 32;
  for (int64_t first = 0; first < length; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, length - first);
    const Real* part = as_operand(grad + first * rank, rows * rank, rows % kBlockRows, tile);
    for (int64_t top = 0; top < rows; top += kBlockRows) {
      float* const to = out + (first + top) * rank;
      const auto put = [=](int row, int64_t column, Vector<Real> sum) { store_floats(to + row * rank + column, sum); };
      product_rows<kBlockRows, Real>({part + top * rank, rank, 1}, inverse, stride, rank, rank, ahead, put);
    }
  }
}

}  // namespace altopt
