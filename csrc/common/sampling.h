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

// How many scores were counted, and the sums of some of them and of their squares.
struct Tally {
  double count = 0, sum = 0, squares = 0;

  ALTOPT_INLINE void add(double score, bool counted, bool summed) {
    count += counted;
    sum += summed ? score : 0;
    squares += summed ? score * score : 0;
  }
};

// Newton's method for the least `c` at which Σ min(1, c·score) reaches the target, and the variance is allowed. The sum
// is concave and piecewise linear in `c`. The variance, Σ score·(1/c − score) over the scores that are not capped, is
// convex and piecewise linear in 1/c. So from zero the steps only rise, and they end when one caps no further score.
struct Multiplier {
  double target, allowed_variance, c = 0, capped = -1;

  ALTOPT_INLINE bool caps(double score) const { return c * score >= 1; }

  // Takes how many scores `c` caps, and the sums of the others. Returns whether to go round again.
  ALTOPT_INLINE bool improve(const Tally& now) {
    if (now.count == capped || !(now.sum > 0) || c == double(INFINITY)) return false;
    capped = now.count;
    c = fmax(c, fmax((target - capped) / now.sum, now.sum / (allowed_variance + now.squares)));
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
  double budget;  // Negative if there is none.

  ALTOPT_INLINE double score(int64_t item) const { return double(scores[item]) * (factors ? factors[item] : 1.0f); }

  // Takes the count of the scores above zero, and the sums of all.
  ALTOPT_INLINE Multiplier first_multiplier(const Tally& all) const {
    const double asked = double(target * (survivors ? *survivors : 1)) / kCertain;
    Multiplier multiplier{asked, double(INFINITY)};
    if (budget >= 0) multiplier = {fmax(1.0, asked * all.count), budget * all.squares};
    if (all.count <= multiplier.target || budget == 0) multiplier.c = double(INFINITY);
    return multiplier;
  }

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
  double budget;  // Negative if there is none.
};

}  // namespace altopt
