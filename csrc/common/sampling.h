// The records and arithmetic of a sampled backward pass. altopt/kernels/sampling/spec.py says what the fields mean.
#pragma once

#include "common/storage.h"

namespace altopt {

constexpr int64_t kCertain = int64_t(1) << 32;

struct Rows {
  const void* data;
  const int64_t* chosen;  // May be null.
  int64_t dtype, stride, height, width;

  template <class Element>
  ALTOPT_INLINE const Element* row(int64_t index) const {
    return static_cast<const Element*>(data) + (chosen ? chosen[index] : index) * stride;
  }
};

struct NormsRecord {
  Rows rows;
  float* norms;
};

struct GatherRecord {
  Rows rows;
  const float* scale;  // May be null.
  void* out;
};

// A row that is not zero must never score zero, nor a finite one infinity. A NaN stays one.
ALTOPT_INLINE float norm_from(float squares, float largest) {
  const float norm = sqrtf(squares);
  return norm < largest || norm > kLargestFloat ? largest : norm;
}

// Newton's method for the `c` at which Σ min(1, c·score) is the target. The sum is concave and piecewise linear in `c`,
// so from zero the steps only rise, and they end when one caps no further score.
struct Multiplier {
  double target, c = 0, capped = -1;

  ALTOPT_INLINE bool caps(double score) const { return c * score >= 1; }

  // Takes how many scores `c` caps and the sum of the others. Returns whether to go round again.
  ALTOPT_INLINE bool improve(double now_capped, double rest) {
    if (now_capped == capped || !(rest > 0)) return false;
    capped = now_capped;
    c = fmax(c, (target - capped) / rest);
    return true;
  }

  ALTOPT_INLINE int64_t units(double score) const {
    return !(score > 0) ? 0 : caps(score) ? kCertain : int64_t(c * score * double(kCertain));
  }
};

struct DrawRecord {
  const float* scores;
  const float* factors;      // May be null.
  const int64_t* survivors;  // May be null.
  int64_t* chosen;
  float* scale;
  int64_t* drawn;
  float* probabilities;
  int64_t size, slots, target, offset;

  ALTOPT_INLINE double score(int64_t item) const { return double(scores[item]) * (factors ? factors[item] : 1.0f); }

  ALTOPT_INLINE double expected_count() const { return double(target * (survivors ? *survivors : 1)) / kCertain; }

  ALTOPT_INLINE int64_t count_drawn(int64_t total_units) const {
    const int64_t count = (total_units + offset) / kCertain;
    return count < slots ? count : slots;
  }

  // Writes out one item, given the units of all those before it.
  ALTOPT_INLINE void place(int64_t item, int64_t units, int64_t units_before, int64_t count) const {
    const int64_t drawn_before = (units_before + offset) / kCertain;
    const bool is_drawn = (units_before + units + offset) / kCertain > drawn_before;
    const int64_t slot = is_drawn ? drawn_before : count + item - drawn_before;
    probabilities[item] = float(double(units) / kCertain);
    if (slot >= slots) return;
    chosen[slot] = item;
    scale[slot] = is_drawn ? float(double(kCertain) / double(units)) : 0.0f;
  }

  // The same when some score is not finite.
  ALTOPT_INLINE void poison(int64_t item) const {
    probabilities[item] = NAN;
    if (item >= slots) return;
    chosen[item] = item;
    scale[item] = NAN;
  }
};

struct ThinRecord {
  Rows grad, inputs;  // The inputs' data is null if there is no weight gradient.
  int64_t* live;
  void *left, *right;
  float* scores;    // May be null.
  int64_t* counts;  // Of the live rows, and of those gathered.
  int64_t target, offset, most_to_pack;
};

}  // namespace altopt
