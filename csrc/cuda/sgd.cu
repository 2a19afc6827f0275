// Moving a weight along a direction.
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;

__global__ void __launch_bounds__(kThreads) sgd_kernel(const __grid_constant__ JobGrid<SgdRecord> grid) {
  const auto place = grid.locate();
  const SgdRecord& job = place.job;
  const int64_t first = (place.block * kThreads + threadIdx.x) * kRun, available = job.size - first;
  if (available <= 0) return;
  auto direction = load_widened<kRun>(job.direction, job.direction_dtype, first, available);
  const auto weights = load_widened<kRun>(job.weight, job.weight_dtype, first, available);
  bool usable = true;
#pragma unroll
  for (int i = 0; i < kRun; ++i) direction.at[i] = sgd_direction(direction.at[i], usable);
  WeightMove(job.move, job.seed)
      .store(job.weight, job.weight_dtype, first, available, 1, weights, direction, uint32_t(first), 1);
  if (!usable) *job.skipped = 1;
}

void sgd_update(const Call<SgdRecord>& call) {
  launch_jobs(call, sgd_kernel, [](const SgdRecord& job) { return ceil_div(job.size, kThreads * kRun); }, {kThreads});
}

}  // namespace

ALTOPT_OPERATION(sgd_update, SgdRecord);

}  // namespace altopt
