// The product `A · Bᵀ` of packed panels, a tile at a time.
//
// Each entry is summed in the order of its columns, so it does not depend on how the work was cut up.
#pragma once

#include "cpu/panels.h"

namespace altopt {

constexpr int kTileVectors = kLanes > 4 ? 3 : 2;  // With half a panel of A, they fill the registers.
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int kLinesPerTurn = 4;
constexpr int64_t kPanelBytes = 384 << 10;  // Of the factor that is read again and again: it must stay in L2.

using Tile = Floats[kLanes][kTileVectors];

// Calls `body` with std::true_type if products should take pairs of bf16, else with std::false_type.
template <class Body>
void with_pairing([[maybe_unused]] int64_t dtype, Body&& body) {
#ifdef __AVX512F__
  // Only AMD's cores multiply pairs as fast as single fp32 values.
  static const bool pairs_pay = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  if (dtype == kBfloat16 && pairs_pay) return body(std::true_type{});
#endif
  body(std::false_type{});
}

namespace multiplying {

template <bool Paired>
ALTOPT_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#ifdef __AVX2__
  // Left to itself, GCC moves the sums between registers and spills some. And the intrinsic for pairs would need every
  // caller compiled for AVX512-BF16.
  Floats result = sum;
  if constexpr (Paired) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  }
  sum = result;
#else
  sum += a * b;
#endif
}

template <bool Paired, int Rows, int Vectors>
ALTOPT_INLINE void add_line(Floats (&sums)[Rows][Vectors], const char* a, const Words* b, int64_t b_stride) {
  Floats across[Vectors];
  ALTOPT_EACH(Vectors, vector) across[vector] = Floats(b[vector * b_stride]);
  ALTOPT_EACH(Rows, row) {
    const Floats down = Floats(Words{} + load_raw<uint32_t>(a + row * sizeof(uint32_t)));
    ALTOPT_EACH(Vectors, vector) add_product<Paired>(sums[row][vector], down, across[vector]);
  }
}

template <int Vectors>
constexpr int kRowsAtOnce = Vectors == 1 || kLanes == 4 ? kLanes : kLanes / 2;

// Panels are padded with zeros to whole turns.
template <bool Paired, int Vectors>
__attribute__((noinline)) void multiply_tile(const Words* a, const Words* b, int64_t b_stride, int64_t turns,
                                             Lookahead& lookahead, Tile& tile) {
  constexpr int kRows = kRowsAtOnce<Vectors>;
  Lookahead ahead = lookahead;  // In registers.
  for (int first = 0; first < kLanes; first += kRows) {
    Floats sums[kRows][Vectors];
    ALTOPT_EACH(kRows, row) ALTOPT_EACH(Vectors, vector) sums[row][vector] = Floats{};
    const char* a_line = reinterpret_cast<const char*>(a) + first * sizeof(uint32_t);
    const Words* b_line = b;
    int64_t left = turns;
    do {
      ahead.advance();
      ALTOPT_EACH(kLinesPerTurn, line) add_line<Paired>(sums, a_line + line * sizeof(Words), b_line + line, b_stride);
      a_line += kLinesPerTurn * sizeof(Words);
      b_line += kLinesPerTurn;
    } while (--left);
    ALTOPT_EACH(kRows, row) ALTOPT_EACH(Vectors, vector) tile[first + row][vector] = sums[row][vector];
  }
  lookahead = ahead;
}

// A tile of one vector is slower, so four are cut into two and two.
inline int64_t next_tile_vectors(int64_t left) { return left == 4 ? 2 : std::min<int64_t>(left, kTileVectors); }

}  // namespace multiplying

// Calls `finish(tile, rows, columns)` for each tile, whose ranges are in whole vectors. Advances `ahead` meanwhile.
template <bool Paired, class Finish>
void multiply(const Panels<Paired>& a, const Panels<Paired>& b, Lookahead ahead, Finish&& finish) {
  using namespace multiplying;
  const int64_t turns = ceil_div(a.lines, kLinesPerTurn), b_stride = b.stride();
  const int64_t passes = kLanes / (b.count == 1 ? kRowsAtOnce<1> : kRowsAtOnce<2>);
  ahead.spread_over(a.count * ceil_div(b.count, kTileVectors) * passes * turns);
  Tile tile;
  for (int64_t down = 0; down < a.count; ++down) {
    for (int64_t across = 0, vectors; across < b.count; across += vectors) {
      vectors = next_tile_vectors(b.count - across);
      const auto kernel = vectors == 1   ? multiply_tile<Paired, 1>
                          : vectors == 2 ? multiply_tile<Paired, 2>
                                         : multiply_tile<Paired, kTileVectors>;
      kernel(a[down], b[across], b_stride, turns, ahead, tile);
      finish(tile, Range{down * kLanes, kLanes}, Range{across * kLanes, vectors * kLanes});
    }
  }
}

}  // namespace altopt
