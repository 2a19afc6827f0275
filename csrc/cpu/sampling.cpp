// Row norms, the draw and the scaled gather of a sampled backward pass.
#include "common/sampling.h"

#include <algorithm>

#include "common/operation.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace altopt {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

// Calls `body(row, a value of the element type)` for each row.
template <class Body>
void for_each_row(const Rows& rows, int threads, const Body& body) {
  const int64_t step = ceil_div(kElementsPerTask, rows.width);
  with_dtype(rows.dtype, [&](auto element) {
    parallel_for(ceil_div(rows.height, step), threads, [&](int64_t task) {
      const int64_t end = std::min(rows.height, (task + 1) * step);
      for (int64_t row = task * step; row < end; ++row) body(row, element);
    });
  });
}

template <class Element>
float norm_of(const Element* row, int64_t width) {
  Floats sums[2] = {}, peaks[2] = {};
  int64_t column = 0;
  for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
    for (int half = 0; half < 2; ++half) {
      const Floats x = absolute(load(row + column + half * kLanes));
      sums[half] += x * x;
      peaks[half] = x > peaks[half] ? x : peaks[half];
    }
  }
  const Floats peak = peaks[0] > peaks[1] ? peaks[0] : peaks[1];
  float squares = sum_of_lanes(sums[0] + sums[1]), largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, float(peak[lane]));
  for (; column < width; ++column) {
    const float x = fabsf(widen(row[column]));
    squares += x * x;
    largest = std::max(largest, x);
  }
  return norm_from(squares, largest);
}

template <class Element>
void scale_row(const Element* row, float scale, int64_t width, Element* out) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) store(out + column, load(row + column) * scale);
  for (; column < width; ++column) store(out + column, widen(row[column]) * scale);
}

void draw_one(const DrawRecord& job) {
  double positive = 0, sum = 0;
  for (int64_t item = 0; item < job.size; ++item) {
    positive += job.score(item) > 0;
    sum += job.score(item);
  }
  if (!std::isfinite(sum)) {
    for (int64_t item = 0; item < job.size; ++item) job.poison(item);
    *job.drawn = job.slots;
    return;
  }

  Multiplier multiplier{job.expected_count()};
  if (positive <= multiplier.target) {
    multiplier.c = INFINITY;
  } else {
    for (double capped = 0, rest = sum; multiplier.improve(capped, rest);) {
      capped = rest = 0;
      for (int64_t item = 0; item < job.size; ++item) {
        const double score = job.score(item);
        capped += multiplier.caps(score);
        rest += multiplier.caps(score) ? 0 : score;
      }
    }
  }

  int64_t total = 0, before = 0;
  for (int64_t item = 0; item < job.size; ++item) total += multiplier.units(job.score(item));
  const int64_t count = *job.drawn = job.count_drawn(total);
  for (int64_t item = 0; item < job.size; ++item) {
    const int64_t units = multiplier.units(job.score(item));
    job.place(item, units, before, count);
    before += units;
  }
}

void row_norms(const Call<NormsRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const NormsRecord& job) {
    for_each_row(job.rows, call.threads, [&](int64_t row, auto element) {
      job.norms[row] = norm_of(job.rows.row<decltype(element)>(row), job.rows.width);
    });
  });
}

void draw(const Call<DrawRecord>& call) { std::for_each_n(call.records, call.count, draw_one); }

void gather_rows(const Call<GatherRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const GatherRecord& job) {
    for_each_row(job.rows, call.threads, [&](int64_t row, auto element) {
      using Element = decltype(element);
      Element* out = static_cast<Element*>(job.out) + row * job.rows.width;
      scale_row(job.rows.row<Element>(row), job.scale ? job.scale[row] : 1.0f, job.rows.width, out);
    });
  });
}

ALTOPT_OPERATION(row_norms, NormsRecord);
ALTOPT_OPERATION(draw, DrawRecord);
ALTOPT_OPERATION(gather_rows, GatherRecord);

}  // namespace
}  // namespace altopt
