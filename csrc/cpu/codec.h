// The 8-bit code maps by arithmetic and permutes; altopt/kernels/reference/codec.py is the oracle.
//
// A level is a magnitude's index in its map: 0, then seven decades of equal steps, then 1. The unsigned map's codes
// are its levels, and the signed map's are 127 plus or minus the level. Level and magnitude are piecewise linear in
// each other, so each direction looks up a straight line.
#pragma once

#include "cpu/bytes.h"
#include "cpu/random_lanes.h"

namespace altopt {

constexpr uint8_t kSignedZero = 127;

// Encoding finds a magnitude's decade from its bits, which are nearly its logarithm. For magnitudes times this factor,
// bits / (bits of the last level below 1) * 38.5 rounds to 32 + decade: its steps fall in the gaps between decades.
constexpr float kCodecFactor = 1.125f;

// Decoding counts signed levels in fours, so that the exponents of level 0 and level 128 agree modulo 8.
constexpr int kSignedUnit = 4;

struct Lines {
  float slope[8], intercept[8];

  constexpr void set(int index, double x0, double y0, double x1, double y1) {
    slope[index % 8] = float((y1 - y0) / (x1 - x0));
    intercept[index % 8] = float(y0 - x0 * (y1 - y0) / (x1 - x0));
  }

  ALTOPT_INLINE Floats at(Ints index, Floats x) const {
    const Floats gradient = look_up(slope, index), height = look_up(intercept, index);
    return gradient * x + height;
  }
};

struct CodeTables {
  Lines magnitudes;     // Of a cell number, by its exponent.
  Lines decades, gaps;  // The level within decade d, and on the way up to it; in 65536ths, plus half of one.
  float first, last;    // The least and greatest magnitude between 0 and 1.
};

constexpr CodeTables code_tables(bool is_signed) {
  CodeTables tables{};
  const auto set_levels = [](Lines& lines, int index, double from, int level, double to) {
    lines.set(index, from * kCodecFactor, 65536 * level + 0.5, to * kCodecFactor, 65536 * (level + 1) + 0.5);
  };
  const int unit = is_signed ? kSignedUnit : 1, unit_doublings = is_signed ? 2 : 0;
  double scale = 1e-6, below = 0;
  int level = 1;
  for (int decade = 0; decade < 7; ++decade, scale *= 10) {
    const int doublings = is_signed ? decade : decade + 1, cells = 1 << doublings;
    const double step = 0.9 * scale / cells, first = 0.1 * scale + step / 2;
    tables.magnitudes.set(127 + unit_doublings + doublings, cells * unit, first, (cells + 1) * unit, first + step);
    set_levels(tables.gaps, decade, below, level - 1, first);
    set_levels(tables.decades, decade, first, level, first + (cells > 1 ? step : first));
    if (decade == 0) tables.first = float(first * kCodecFactor);
    below = first + step * (cells - 1);
    level += cells;
  }
  // The magnitudes 0 and 1 share the one entry that is left.
  tables.magnitudes.set(is_signed ? 0 : 127, is_signed ? 0 : 1, 0, is_signed ? 128 * unit : 256, 1);
  set_levels(tables.decades, 7, below, level - 1, 1);
  tables.gaps.intercept[7] = float(65536 * level);
  tables.last = float(below * kCodecFactor);
  return tables;
}

template <bool Signed>
inline constexpr CodeTables kCodeTables = code_tables(Signed);

// Each decade's cells are numbered from a power of two: its level in the signed map, and one more in the unsigned.
template <bool Signed>
ALTOPT_INLINE Floats decode(const uint8_t* codes) {
  constexpr const Lines& magnitudes = kCodeTables<Signed>.magnitudes;
  const Floats biased = load_biased_bytes(codes);
  if constexpr (Signed) {
    const Floats cell = biased * float(kSignedUnit) - (kByteBias + kSignedZero) * kSignedUnit;
    const Ints exponent = Ints(cell) >> 23;
    const Words height = Words(look_up(magnitudes.intercept, exponent)) ^ (Words(cell) & 0x80000000u);
    return look_up(magnitudes.slope, exponent) * cell + Floats(height);
  } else {
    const Floats cell = biased - (kByteBias - 1);
    return magnitudes.at(Ints(cell) >> 23, cell);
  }
}

// The level above each magnitude with the probability that leaves it unbiased, by 16 bits of `noise`; else the one
// below. A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
template <bool Signed>
ALTOPT_INLINE Bytes rounded_levels(const Floats* values, float scale, MomentNoise<Signed>& noise) {
  constexpr const CodeTables& tables = kCodeTables<Signed>;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest whole number in the low bits.
  const float last_bits = float(bit_cast<int32_t>(tables.last));
  Floats magnitudes[4], logarithms[4], within[4];
  Words levels[4];
  // Stage by stage: one vector's chain of results is too long for the processor to overlap with the next.
  ALTOPT_EACH(4, at) magnitudes[at] = (Signed ? absolute(values[at]) : values[at]) * scale;
  ALTOPT_EACH(4, at) {
    const Floats raised = larger(magnitudes[at], broadcast(tables.first));
    if (!Signed) magnitudes[at] = raised;
    logarithms[at] = to_floats(Ints(raised));
  }
  ALTOPT_EACH(4, at) {
    const Ints decade = Ints(logarithms[at] * (38.5f / last_bits) + kRounder);
    within[at] = tables.decades.at(decade, magnitudes[at]);
  }
  ALTOPT_EACH(4, at) {
    // This steps in the middle of each decade. The level is concave there, so the lower line is the true one.
    const Ints nearest_gap = Ints(logarithms[at] * (39.0f / last_bits) + kRounder);
    within[at] = smaller(within[at], tables.gaps.at(nearest_gap, magnitudes[at]));
  }
  ALTOPT_EACH(4, at) levels[at] = Words(truncated(within[at])) + noise.next();
  return packed_high_halves(levels);
}

// Encodes four vectors. `scale` is `kCodecFactor` over the block's absolute maximum.
template <bool Signed>
ALTOPT_INLINE void encode(uint8_t* codes, const Floats* values, float scale, MomentNoise<Signed>& noise) {
  const Bytes levels = rounded_levels<Signed>(values, scale, noise);
  const SignedBytes signs = packed_signs(values);
  if constexpr (Signed) {  // There is no code for -1.
    store_packed(codes, signs < 0 ? kSignedZero - (levels < kSignedZero ? levels : kSignedZero) : kSignedZero + levels);
  } else {
    store_packed(codes, signs > 0 ? levels : 0);
  }
}

}  // namespace altopt
