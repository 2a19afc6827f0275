// Moving a weight along a direction.
#include "cpu/simd.h"

#include "common/records.h"
#include "cpu/random_lanes.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

template <class Direction, class Weight>
void move_range(const SgdRecord& job, Range range) {
  const auto* directions = static_cast<const Direction*>(job.direction);
  auto* weights = static_cast<Weight*>(job.weight);
  const float lr = job.move.lr, keep = job.move.keep;
  const bool stochastic = job.move.stochastic;
  RandomLanes noise(stream_key(job.seed.position, job.seed.step, kWeightRounding),
                    lane_indices() + uint32_t(job.seed.offset + range.begin), kLanes);
  Ints usable = ~Ints{};
  const auto move = [&](const Direction* direction, Weight* weight) {
    const Floats moved = moved_weight(load(weight), sgd_direction(load(direction), usable), lr, keep);
    store_weight(weight, moved, stochastic, noise.next());
  };
  int64_t at = range.begin;
  for (; at + kLanes <= range.end(); at += kLanes) move(directions + at, weights + at);
  if (const int64_t rest = range.end() - at) {
    Direction direction[kLanes] = {};
    Weight weight[kLanes] = {};
    std::copy_n(directions + at, rest, direction);
    std::copy_n(weights + at, rest, weight);
    move(direction, weight);
    std::copy_n(weight, rest, weights + at);
  }
  if (!all_lanes(usable)) __atomic_store_n(job.skipped, 1, __ATOMIC_RELAXED);
}

void sgd_update(const Call<SgdRecord>& call) {
  for_each_range(call, [](const SgdRecord& job, Range range) {
    with_dtype(job.direction_dtype, [&](auto direction) {
      with_dtype(job.weight_dtype, [&](auto weight) { move_range<decltype(direction), decltype(weight)>(job, range); });
    });
  });
}

ALTOPT_OPERATION(sgd_update, SgdRecord);

}  // namespace
}  // namespace altopt
