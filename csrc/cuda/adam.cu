// The Adam update.
#include "cuda/codec.cuh"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRounds = 4;  // Each thread block takes this many turns, to spread the cost of finding its job.
constexpr int kSpan = kThreads * kRun * kRounds;

__global__ void __launch_bounds__(kThreads, 3) adam_kernel(const __grid_constant__ JobGrid<AdamRecord> grid) {
  __shared__ AdamRecord job;  // Here the compiler knows that no store to a tensor changes it.
  const auto place = grid.locate();
  if (threadIdx.x == 0) job = place.job;
  __syncthreads();

  const Gains gains = job.adam.gains();
  const float grad_scale = job.grad_scale ? *job.grad_scale : 1.0f;
  const WeightMove move(job.move, job.seed);
  bool usable = true;
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int64_t first = place.block * kSpan + (round * kThreads + threadIdx.x) * kRun;
    if (first / kBlockSize * kBlockSize >= job.size) break;  // Whole warps only: they shuffle.
    const int64_t available = job.size - first;
    Values values = load_widened<kRun>(job.grad, job.grad_dtype, first, available), weights{};
    if (job.moves_weight) weights = load_widened<kRun>(job.target, job.target_dtype, first, available);
    Values m = load_moment<true>(job.m, job.m_absmax, first, available);
    Values v = load_moment<false>(job.v, job.v_absmax, first, available);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values.at[i] = adam_direction(i < available ? values.at[i] * grad_scale : 0.0f, m.at[i], v.at[i], gains, usable);
    }
    if (job.moves_weight) {
      move.store(job.target, job.target_dtype, first, available, 1, weights, values, uint32_t(first), 1);
    } else {
      store_run(static_cast<float*>(job.target) + first, values, available);
    }
    store_moment<true>(job.m, job.m_absmax, m, job.seed, first, available);
    store_moment<false>(job.v, job.v_absmax, v, job.seed, first, available);
  }
  if (!usable) *job.skipped = 1;
}

void adam_update(const Call<AdamRecord>& call) {
  launch_jobs(call, adam_kernel, [](const AdamRecord& job) { return ceil_div(job.size, kSpan); }, {kThreads});
}

}  // namespace

ALTOPT_OPERATION(adam_update, AdamRecord);

}  // namespace altopt
