// The softmax of each row, with its loss and its gradient. A row stays in the cache between its three passes.
#include "common/softmax.h"

#include "common/operation.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace altopt {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;
constexpr int64_t kElementsPerSum = 64 * kLanes;  // A longer sum in fp32 would lose its small terms.

// For `x` that is not much above zero. A NaN stays one.
ALTOPT_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest whole number in the low bits.
  const Floats rounded = x * 1.44269504f + kRounder, whole = rounded - kRounder;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = broadcast(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  return x < kLeastExponent ? Floats{} : series * Floats((Words(rounded) + 127u) << 23);
}

// Near zero the formula would cancel, so a series takes its place.
ALTOPT_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x, decay = exponential(-2 * absolute(x));
  const Floats tail = -1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835)));
  return square < 0.0625f ? x + x * square * tail : (x < 0 ? decay - 1 : 1 - decay) / (1 + decay);
}

// Calls `body(elements, column, inside)` for each vector of a row. A last, partial one is a padded copy.
template <class Element, class Body>
ALTOPT_INLINE void for_each_vector(Element* row, int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(row + begin, begin, ~Ints{});
  if (const int32_t rest = end - begin) {
    Element padded[kLanes] = {};
    std::copy_n(row + begin, rest, padded);
    body(padded, begin, Ints(lane_indices()) < rest);
    std::copy_n(padded, rest, row + begin);
  }
}

template <class Element>
float largest_in(Element* row, int64_t begin, int64_t end) {
  Floats peaks = broadcast(-INFINITY);
  for_each_vector(row, begin, end, [&](Element* from, int64_t, Ints inside) {
    peaks = larger(inside ? load(from) : peaks, peaks);
  });
  return largest_lane(peaks);
}

template <bool IsCapped>
ALTOPT_INLINE Floats capped(Floats x, float inner) {
  return IsCapped ? hyperbolic_tangent(x * inner) : x;
}

template <bool IsCapped, class Element>
Summary summarise(const SoftmaxRecord& job, Element* row, int64_t target) {
  const float outer = job.outer, inner = job.inner;
  const float before = largest_in(row, 0, std::max<int64_t>(target, 0));
  const float top = std::max(before, largest_in(row, std::max<int64_t>(target, 0), job.width));
  const float largest = capped<IsCapped>(broadcast(top), inner)[0];
  PowerSums<double> sums;
  for (int64_t begin = 0; begin < job.width; begin += kElementsPerSum) {
    PowerSums<Floats> part;
    for_each_vector(row, begin, std::min(job.width, begin + kElementsPerSum), [&](Element* from, int64_t, Ints inside) {
      const Floats shifted = inside ? (capped<IsCapped>(load(from), inner) - largest) * outer : Floats{};
      part.add(shifted, inside ? exponential(shifted) : Floats{});
    });
    sums.total += sum_of_lanes(part.total);
    sums.weighted += sum_of_lanes(part.weighted);
    sums.squares += sum_of_lanes(part.squares);
    sums.plain += sum_of_lanes(part.plain);
  }
  const float chosen = target < 0 ? 0.0f : widen(row[target]);
  return summary_of(job, {float(sums.total), float(sums.weighted), float(sums.squares), float(sums.plain)}, largest,
                    target >= 0, (capped<IsCapped>(broadcast(chosen), inner)[0] - largest) * outer,
                    chosen == top && chosen > before);
}

template <bool IsCapped, class Element>
void differentiate(const SoftmaxRecord& job, int64_t token) {
  Element* row = static_cast<Element*>(job.products) + token * job.width;
  const int64_t target = job.targets[token] >= 0 && job.targets[token] < job.width ? job.targets[token] : -1;
  if (!job.is_summarised) job.summary[token] = summarise<IsCapped>(job, row, target);
  const float outer = job.outer, inner = job.inner, gain = job.gain;
  const float largest = job.summary[token].largest, log_sum = job.summary[token].log_sum;
  for_each_vector(row, 0, job.width, [=](Element* at, int64_t column, Ints) {
    const Floats x = capped<IsCapped>(load(at), inner), probability = exponential((x - largest) * outer - log_sum);
    const Floats gradient = lane_indices() == uint32_t(target - column) ? probability - 1 : probability;
    store(at, gain * (IsCapped ? gradient * (1 - x * x) : gradient));
  });
}

void softmax_gradient(const Call<SoftmaxRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const SoftmaxRecord& job) {
    const int64_t step = ceil_div(kElementsPerTask, job.width);
    with_dtype(job.dtype, [&](auto element) {
      using Element = decltype(element);
      const auto run = job.inner ? differentiate<true, Element> : differentiate<false, Element>;
      parallel_for(ceil_div(job.height, step), call.threads, [&](int64_t task) {
        for (int64_t token = task * step; token < std::min(job.height, (task + 1) * step); ++token) run(job, token);
      });
    });
  });
}

ALTOPT_OPERATION(softmax_gradient, SoftmaxRecord);

}  // namespace
}  // namespace altopt
