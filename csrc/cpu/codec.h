// The 8-bit code maps by arithmetic, without gathers; altopt/kernels/reference/codec.py is the oracle.
//
// A level is a magnitude's index in its map: 0, then seven decades of equal steps, then 1. The unsigned map's codes
// are its levels, and the signed map's are 127 plus or minus the level.
#pragma once

#include "cpu/simd.h"

namespace altopt {

constexpr int kSignedZero = 127;

// The level as a function of the magnitude, on one straight piece. It counts in 65536ths, and adds half of one.
struct Line {
  float slope, intercept;
};

struct CodeTables {
  float first[8], span[8];                     // Of a decade's magnitudes, by the exponent of its cell number.
  float decade_slope[8], decade_intercept[8];  // Within decade d.
  float gap_slope[8], gap_intercept[8];        // From the last magnitude below decade d to its first.
  Line top;                                    // From the last decade to 1.
};

constexpr Line line_through(double magnitude, int level, double step) {
  return {float(65536 / step), float(65536 * (level - magnitude / step) + 0.5)};
}

constexpr CodeTables code_tables(bool is_signed) {
  CodeTables tables{};
  double scale = 1e-6, below = 0;
  int level = 1;
  for (int decade = 0; decade < 7; ++decade, scale *= 10) {
    const int doublings = is_signed ? decade : decade + 1, cells = 1 << doublings;
    const double step = 0.9 * scale / cells, first = 0.1 * scale + step / 2;
    tables.first[(doublings + 127) % 8] = float(first);
    tables.span[(doublings + 127) % 8] = float(0.9 * scale);
    const Line gap = line_through(first, level, first - below);
    const Line within = cells > 1 ? line_through(first, level, step) : gap;
    tables.gap_slope[decade] = gap.slope;
    tables.gap_intercept[decade] = gap.intercept;
    tables.decade_slope[decade] = tables.decade_slope[7] = tables.gap_slope[7] = within.slope;
    tables.decade_intercept[decade] = tables.decade_intercept[7] = tables.gap_intercept[7] = within.intercept;
    below = first + step * (cells - 1);
    level += cells;
  }
  tables.first[((is_signed ? 7 : 8) + 127) % 8] = 1;
  tables.top = line_through(1, level, 1 - below);
  return tables;
}

template <bool Signed>
inline constexpr CodeTables kCodeTables = code_tables(Signed);

template <bool Signed>
ALTOPT_INLINE Floats decode(Ints codes) {
  constexpr const CodeTables& tables = kCodeTables<Signed>;
  const Floats with_sign = to_floats(Signed ? codes - kSignedZero : codes);
  const Floats level = Signed ? absolute(with_sign) : with_sign;
  // Each decade's cells are numbered from a power of two: the exponent is the decade, the mantissa the place in it.
  const Words cell = Words(Signed ? level : level + 1.0f);
  const Ints decade = Ints(cell >> 23);
  const Floats place = Floats((cell & 0x007FFFFFu) | 0x3F800000u) - 1.0f;
  const Floats magnitude = smaller(look_up(tables.first, decade) + look_up(tables.span, decade) * place, level);
  return Signed ? Floats(Words(magnitude) | (Words(with_sign) & 0x80000000u)) : magnitude;
}

// The level above `magnitude` with the probability that leaves it unbiased, by 16 bits of `noise`; else the one below.
template <bool Signed>
ALTOPT_INLINE Ints rounded_level(Floats magnitude, Words noise) {
  constexpr const CodeTables& tables = kCodeTables<Signed>;
  // A float's bits are nearly its logarithm. This fit passes each whole number inside a gap between decades, where
  // either neighbour will do.
  constexpr float kOctaves = 3.29f, kSlope = 0x1p-23f / kOctaves, kIntercept = 6 - (127 - 3.3776f) / kOctaves;
  const Floats decades = larger(to_floats(Ints(magnitude)) * kSlope + kIntercept, Floats{});
  const Ints decade = truncated(decades), nearest_gap = truncated(decades + 0.35f);
  // The level is concave, so the lowest line is the true one; but for the last piece, which is steeper again.
  const Floats within = look_up(tables.decade_slope, decade) * magnitude + look_up(tables.decade_intercept, decade);
  const Floats gap = look_up(tables.gap_slope, nearest_gap) * magnitude + look_up(tables.gap_intercept, nearest_gap);
  const Floats level = larger(smaller(within, gap), tables.top.slope * magnitude + tables.top.intercept);
  return Ints((Words(truncated(level)) + noise) >> 16);
}

// `scale` is the reciprocal of the block's absolute maximum. The signed map has no -1: `store_bytes` clamps that.
ALTOPT_INLINE void encode_signed(uint8_t* codes, Floats values, float scale, Words noise) {
  const Ints level = rounded_level<true>(absolute(values) * scale, noise);
  store_bytes(codes, Ints(values) < 0 ? kSignedZero - level : kSignedZero + level);
}

// A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
ALTOPT_INLINE void encode_unsigned(uint8_t* codes, Floats values, float scale, Words noise) {
  const Ints level = rounded_level<false>(values * scale, noise);
  store_bytes(codes, Ints(values) > 0 ? (level > 1 ? level : 1) : 0);
}

}  // namespace altopt
