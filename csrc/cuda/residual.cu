// GaLore's residual. One block serves a matrix, a warp for each row, so its sums need neither atomics nor scratch.
#include "common/records.h"
#include "common/residual.h"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRun = 4;

__global__ void __launch_bounds__(kThreads) measure_kernel(const __grid_constant__ JobGrid<ResidualRecord> grid) {
  const auto place = grid.locate();
  const ResidualRecord job = place.job;
  const int lane = threadIdx.x % kWarpSize;
  double sums[3] = {};
  for (int64_t row = place.block * job.rows + threadIdx.x / kWarpSize; row < (place.block + 1) * job.rows;
       row += kWarps) {
    const float whole = job.row_squares[row];
    float inside = 0, moved = 0;
    for (int64_t first = lane * kRun; first < job.rank; first += kWarpSize * kRun) {
      const auto low_rank = load_run<kRun>(job.low_rank + row * job.rank + first, job.rank - first);
      const auto direction = load_run<kRun>(job.direction + row * job.rank + first, job.rank - first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        inside += low_rank.at[i] * low_rank.at[i];
        moved += direction.at[i] * direction.at[i];
      }
    }
    inside = warp_reduce(inside, Sum{});
    moved = warp_reduce(moved, Sum{});
    if (lane != 0) continue;
    const bool usable = is_finite(inside) && is_finite(whole);
    const float ratio = sqrtf(moved) / (sqrtf(inside) + kNormEps);
    const float scale = usable && is_finite(ratio) ? ratio : 0.0f;
    job.row_scale[row] = scale;
    if (usable) {
      const double outside = fmaxf(whole - inside, 0.0f);
      sums[0] += double(scale) * scale * outside;
      sums[1] += outside;
      sums[2] += whole;
    } else {
      sums[2] = INFINITY;
    }
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const double total = block_reduce(sums[i], Sum{});
    if (threadIdx.x == 0) job.sums[place.block * 3 + i] = total;
  }
}

__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ JobGrid<ResidualRecord> grid) {
  __shared__ float limit;
  const auto place = grid.locate();
  const ResidualRecord job = place.job;
  if (threadIdx.x == 0) limit = limit_growth(job, place.block);
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize;
  for (int64_t row = place.block * job.rows + threadIdx.x / kWarpSize; row < (place.block + 1) * job.rows;
       row += kWarps) {
    const float scale = __shfl_sync(kWholeWarp, lane == 0 ? job.row_scale[row] *= limit : 0.0f, 0);
    if (scale == 0) continue;
    for (int64_t first = lane * kRun; first < job.rank; first += kWarpSize * kRun) {
      const auto low_rank = load_run<kRun>(job.low_rank + row * job.rank + first, job.rank - first);
      auto direction = load_run<kRun>(job.direction + row * job.rank + first, job.rank - first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) direction.at[i] -= scale * low_rank.at[i];
      store_run(job.direction + row * job.rank + first, direction, job.rank - first);
    }
  }
}

int64_t matrices(const ResidualRecord& job) { return job.stack; }

void measure_residual(const Call<ResidualRecord>& call) { launch_jobs(call, measure_kernel, matrices, {kThreads}); }

void fold_residual(const Call<ResidualRecord>& call) { launch_jobs(call, fold_kernel, matrices, {kThreads}); }

}  // namespace

ALTOPT_OPERATION(measure_residual, ResidualRecord);
ALTOPT_OPERATION(fold_residual, ResidualRecord);

}  // namespace altopt
