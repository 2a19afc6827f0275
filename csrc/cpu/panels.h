// Packing the factors of a product `A · Bᵀ` into the one layout that its kernel reads.
//
// A panel holds `kLanes` rows of a factor, zero-padded, as a sequence of lines. A line is one vector with a lane for
// each row: one column in fp32, or with `Paired` two neighbouring columns in bf16.
#pragma once

#include <memory>
#include <utility>

#include "cpu/matrix_view.h"

namespace altopt {

template <bool Paired>
struct Panels {
  static constexpr int kColumnsPerLine = Paired ? 2 : 1;

  Words* data;
  int64_t count, lines;

  Panels(Words* memory, int64_t rows, int64_t columns)
      : data(memory), count(ceil_div(rows, kLanes)), lines(ceil_div(columns, kColumnsPerLine)) {}

  // Whole squares fit. The odd line keeps neighbouring panels out of each other's cache sets.
  int64_t stride() const { return ceil_div(lines, kLanes) * kLanes + 1; }
  Words* operator[](int64_t panel) const { return data + panel * stride(); }

  static int64_t vectors_for(int64_t rows, int64_t columns) {
    const Panels panels(nullptr, rows, columns);
    return panels.count * panels.stride();
  }
};

// This thread's memory for panels, kept between calls: under a megabyte, at ranks up to a thousand.
inline Words* panel_memory(int64_t vectors) {
  struct alignas(64) Line {
    Words words;
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local int64_t capacity = 0;
  if (vectors > capacity) {
    memory.reset(new Line[ceil_div(vectors * sizeof(Words), sizeof(Line))]);
    capacity = vectors;
  }
  return &memory[0].words;
}

namespace packing {

using Square = Words[kLanes];

// Trades the lanes of `low` whose index has `Bit` for the lanes of `high` whose index lacks it.
template <uint32_t Bit, uint32_t... Lane>
ALTOPT_INLINE void trade_lanes(Words& low, Words& high, std::integer_sequence<uint32_t, Lane...>) {
  const Floats x = Floats(low), y = Floats(high);
#ifdef __clang__
  low = Words(__builtin_shufflevector(x, y, (Lane & Bit ? kLanes + Lane - Bit : Lane)...));
  high = Words(__builtin_shufflevector(x, y, (Lane & Bit ? kLanes + Lane : Lane + Bit)...));
#else
  low = Words(__builtin_shuffle(x, y, Words{(Lane & Bit ? kLanes + Lane - Bit : Lane)...}));
  high = Words(__builtin_shuffle(x, y, Words{(Lane & Bit ? kLanes + Lane : Lane + Bit)...}));
#endif
}

template <uint32_t Bit = kLanes / 2>
ALTOPT_INLINE void transpose(Square& square) {
  ALTOPT_EACH(kLanes, line) {
    if (line & Bit) continue;
    trade_lanes<Bit>(square[line], square[line + Bit], std::make_integer_sequence<uint32_t, kLanes>{});
  }
  if constexpr (Bit > 1) transpose<Bit / 2>(square);
}

template <class Element>
__attribute__((noinline)) void gather_square(const MatrixView& from, int64_t row, int64_t column, float* columns) {
  std::fill_n(columns, kLanes * kLanes, 0.0f);
  const int64_t height = std::min<int64_t>(kLanes, from.rows - row);
  const int64_t width = std::min<int64_t>(kLanes, from.columns - column);
  for (int64_t across = 0; across < width; ++across) {
    for (int64_t down = 0; down < height; ++down) {
      columns[across * kLanes + down] = widen(*from.at<Element>(row + down, column + across));
    }
  }
}

// The `kLanes` columns from (row, column) on, in fp32.
template <class Element>
ALTOPT_INLINE void load_square(const MatrixView& from, int64_t row, int64_t column, Square& square) {
  const bool whole = row + kLanes <= from.rows && column + kLanes <= from.columns;
  if (whole && (from.row_stride == 1 || from.column_stride == 1)) {
    const Element* corner = from.at<Element>(row, column);
    const int64_t stride = from.row_stride == 1 ? from.column_stride : from.row_stride;
    ALTOPT_EACH(kLanes, line) square[line] = Words(load(corner + line * stride));
    if (from.row_stride != 1) transpose(square);
  } else {
    float columns[kLanes * kLanes];
    gather_square<Element>(from, row, column, columns);
    ALTOPT_EACH(kLanes, line) square[line] = load_raw<Words>(columns + line * kLanes);
  }
}

// The nearest bf16, in the high half.
template <class Element>
ALTOPT_INLINE Words as_bfloat16(Words bits) {
  if constexpr (std::is_same_v<Element, Bfloat16>) return bits;
  return Floats(bits) != Floats(bits) ? bits | 0x00400000u : bits + nearest_carry(bits);
}

template <class Element, bool Paired>
ALTOPT_INLINE void pack_square(const MatrixView& from, int64_t row, int64_t column, Words* panel, Floats* squares) {
  Square square;
  load_square<Element>(from, row, column, square);
  if (squares) {
    Floats sums[2] = {};
    ALTOPT_EACH(kLanes, line) sums[line % 2] += Floats(square[line]) * Floats(square[line]);
    squares[row / kLanes] += sums[0] + sums[1];
  }
  ALTOPT_EACH(kLanes, line) {
    if constexpr (!Paired) {
      panel[column + line] = square[line];
    } else if (line % 2) {
      panel[column / 2 + line / 2] =
          (as_bfloat16<Element>(square[line]) & 0xFFFF0000u) | as_bfloat16<Element>(square[line - 1]) >> 16;
    }
  }
}

template <class Element, bool Paired>
__attribute__((noinline)) void pack_all(const MatrixView from, const Panels<Paired> panels, Floats* squares) {
  const int64_t across = ceil_div(from.columns, kLanes), down = panels.count;
  const bool column_major = from.is_column_major();  // Follow the source through memory.
  for (int64_t outer = 0; outer < (column_major ? across : down); ++outer) {
    for (int64_t inner = 0; inner < (column_major ? down : across); ++inner) {
      const int64_t panel = column_major ? inner : outer, column = (column_major ? outer : inner) * kLanes;
      pack_square<Element, Paired>(from, panel * kLanes, column, panels[panel], squares);
    }
  }
}

}  // namespace packing

// Adds the squared norm of each row to `squares`, a vector for each panel, unless that is null.
template <bool Paired>
Panels<Paired> pack(const MatrixView& from, Words* memory, Floats* squares = nullptr) {
  const Panels<Paired> panels(memory, from.rows, from.columns);
  with_dtype(from.dtype, [&](auto element) { packing::pack_all<decltype(element)>(from, panels, squares); });
  return panels;
}

}  // namespace altopt
