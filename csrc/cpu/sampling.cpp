// Row norms, the draw and the scaled gather of a sampled backward pass.
#include "common/sampling.h"

#include <algorithm>
#include <vector>

#include "common/operation.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace altopt {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;
constexpr int64_t kPrefetchBytes = 2048;

// Calls `body(index, row, ahead)` for each row. The body prefetches from `ahead`, which is `row` some kilobytes later:
// the processor's own prefetcher stops at each page, and cannot know which row is chosen next.
template <class Body>
void for_each_row(const Rows& rows, int threads, const Body& body) {
  const int64_t step = ceil_div(kElementsPerTask, rows.width);
  with_dtype(rows.dtype, [&](auto element) {
    using Element = decltype(element);
    const int64_t distance = kPrefetchBytes / sizeof(Element);
    const bool long_rows = rows.width > 4 * distance;
    const int64_t rows_ahead = long_rows ? 0 : ceil_div(distance, rows.width);
    parallel_for(ceil_div(rows.height, step), threads, [&](int64_t task) {
      const int64_t end = std::min(rows.height, (task + 1) * step);
      for (int64_t index = task * step; index < end; ++index) {
        const Element* later = rows.row<Element>(std::min(index + rows_ahead, rows.height - 1));
        body(index, rows.row<Element>(index), address_of(later, long_rows ? distance : 0));
      }
    });
  });
}

template <class Element>
float norm_of(const Element* row, const Element* ahead, int64_t width) {
  Floats sums[2] = {}, peaks[2] = {};
  int64_t column = 0;
  for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
    for (int half = 0; half < 2; ++half) {
      const Floats x = absolute(load(row + column + half * kLanes));
      sums[half] += x * x;
      peaks[half] = larger(x, peaks[half]);
      prefetch<1>(ahead, column + half * kLanes);
    }
  }
  float squares = sum_of_lanes(sums[0] + sums[1]), largest = largest_lane(larger(peaks[0], peaks[1]));
  for (; column < width; ++column) {
    const float x = fabsf(widen(row[column]));
    squares += x * x;
    largest = std::max(largest, x);
  }
  return norm_from(squares, largest);
}

// It stops at the first value that is not zero, so a row that has a gradient costs next to nothing.
template <class Element>
bool is_zero(const Element* row, int64_t width) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) {
    if (!all_lanes(load(row + column) == Floats{})) return false;
  }
  return std::all_of(row + column, row + width, [](Element x) { return widen(x) == 0; });
}

template <class Element>
void scale_row(const Element* row, const Element* ahead, float scale, int64_t width, Element* out) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) {
    store(out + column, load(row + column) * scale);
    prefetch<1>(ahead, column);
    prefetch<1>(out, column + kPrefetchBytes / sizeof(Element));
  }
  for (; column < width; ++column) store(out + column, widen(row[column]) * scale);
}

void draw_one(const DrawRecord& job) {
  Tally all;
  for (int64_t item = 0; item < job.size; ++item) all.add(job.score(item), job.score(item) > 0, true);
  if (!std::isfinite(all.sum)) {
    for (int64_t item = 0; item < job.size; ++item) job.poison(item);
    *job.drawn = job.slots;
    return;
  }

  Multiplier multiplier = job.first_multiplier(all);
  for (Tally now{0, all.sum, all.squares}; multiplier.improve(now);) {
    now = {};
    for (int64_t item = 0; item < job.size; ++item) {
      const double score = job.score(item);
      now.add(score, multiplier.caps(score), !multiplier.caps(score));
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
    for_each_row(job.rows, call.threads, [&](int64_t index, const auto* row, const auto* ahead) {
      job.norms[index] = norm_of(row, ahead, job.rows.width);
    });
  });
}

void draw(const Call<DrawRecord>& call) { std::for_each_n(call.records, call.count, draw_one); }

void gather_rows(const Call<GatherRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const GatherRecord& job) {
    for_each_row(job.rows, call.threads, [&](int64_t index, const auto* row, const auto* ahead) {
      auto* out = static_cast<std::decay_t<decltype(*row)>*>(job.out) + index * job.rows.width;
      scale_row(row, ahead, job.scale ? job.scale[index] : 1.0f, job.rows.width, out);
    });
  });
}

// All that a linear layer needs before its products, in one call: on small layers, Python's time would be most of it.
void thin_one(const ThinRecord& job, int threads) {
  std::vector<float> norms(job.grad.height);
  const bool needs_norms = job.inputs.data || job.scores;
  for_each_row(job.grad, threads, [&](int64_t index, const auto* row, const auto* ahead) {
    norms[index] = needs_norms ? norm_of(row, ahead, job.grad.width) : !is_zero(row, job.grad.width);
  });
  if (job.scores) std::copy(norms.begin(), norms.end(), job.scores);
  int64_t live = 0;
  for (int64_t row = 0; row < job.grad.height; ++row) {
    if (norms[row] == 0) continue;
    norms[live] = norms[row];
    job.live[live++] = row;
  }
  job.counts[0] = live;
  job.counts[1] = 0;
  if (!job.inputs.data || !live) return;

  std::vector<int64_t> rows(job.live, job.live + live), sources(rows);
  for (int64_t& source : sources) source = job.inputs.chosen ? job.inputs.chosen[source] : source;
  Rows grad = job.grad, inputs = job.inputs;
  grad.chosen = rows.data();
  inputs.chosen = sources.data();
  grad.height = inputs.height = live;

  const bool has_budget = job.budget >= 0, draws = job.target < (has_budget ? 1 : live) * kCertain;
  std::vector<float> factors(live), scale;
  if (draws || job.scores) {
    const NormsRecord of_inputs{inputs, factors.data()};
    row_norms({&of_inputs, nullptr, 1, threads, 0, nullptr});
    for (int64_t at = 0; job.scores && at < live; ++at) job.scores[rows[at]] *= factors[at];
  }
  if (draws) {
    const int64_t slots = has_budget ? live : ceil_div(job.target, kCertain);
    std::vector<int64_t> chosen(slots);
    std::vector<float> probabilities(live);
    scale.resize(slots);
    draw_one({norms.data(), factors.data(), nullptr, chosen.data(), scale.data(), &grad.height, probabilities.data(),
              live, slots, job.target, job.offset, job.budget});
    inputs.height = grad.height;
    for (int64_t slot = 0; slot < grad.height; ++slot) {  // In place, since the drawn items are in order.
      rows[slot] = rows[chosen[slot]];
      sources[slot] = sources[chosen[slot]];
    }
  } else if (live > job.most_to_pack) {
    return;
  }
  const GatherRecord sides[] = {{grad, draws ? scale.data() : nullptr, job.left}, {inputs, nullptr, job.right}};
  gather_rows({sides, nullptr, 2, threads, 0, nullptr});
  job.counts[1] = grad.height;
}

void thin_rows(const Call<ThinRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const ThinRecord& job) { thin_one(job, call.threads); });
}

ALTOPT_OPERATION(thin_rows, ThinRecord);
ALTOPT_OPERATION(row_norms, NormsRecord);
ALTOPT_OPERATION(draw, DrawRecord);
ALTOPT_OPERATION(gather_rows, GatherRecord);

}  // namespace
}  // namespace altopt
