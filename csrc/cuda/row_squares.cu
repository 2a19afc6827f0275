// The squared norm of each row of a gradient, which cuBLAS cannot give beside the projection.
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"

namespace altopt {
namespace {

constexpr int kWarps = 16;
constexpr int kRows = kWarpSize;  // Of one block.
constexpr int kRun = 8;

// The part of a row's sum that falls to one of `parts` threads.
__device__ __forceinline__ float partial_sum(const ProjectRecord& job, int64_t matrix, int64_t row, int part,
                                             int parts) {
  const Matrices grad = job.grad;
  const int64_t columns = row < job.shape.rows ? job.shape.columns : 0;
  const int64_t start = matrix * grad.stack_stride + row * grad.row_stride;
  float sum = 0;
  for (int64_t column = part * kRun; column < columns; column += parts * kRun) {
    const auto values = load_widened<kRun>(grad.data, grad.dtype, start + column * grad.column_stride,
                                           columns - column, grad.column_stride);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += values.at[i] * values.at[i];
  }
  return sum;
}

__global__ void __launch_bounds__(kWarps * kWarpSize)
    row_squares_kernel(const __grid_constant__ JobGrid<ProjectRecord> grid) {
  __shared__ float by_warp[kWarps][kRows];
  const auto [job, block] = grid.locate();
  const int64_t rows = job.shape.rows, ranges = ceil_div(rows, kRows);
  const int64_t matrix = block / ranges, first_row = block % ranges * kRows;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  float* out = job.row_squares + matrix * rows;

  // Lanes go the way that memory does: along a row, or across rows.
  if (job.grad.column_stride <= job.grad.row_stride) {
    for (int64_t row = first_row + warp; row < min(first_row + kRows, rows); row += kWarps) {
      const float sum = warp_reduce(partial_sum(job, matrix, row, lane, kWarpSize), Sum{});
      if (lane == 0) out[row] = sum;
    }
    return;
  }
  by_warp[warp][lane] = partial_sum(job, matrix, first_row + lane, warp, kWarps);
  __syncthreads();
  if (warp != 0 || first_row + lane >= rows) return;
  float sum = 0;
  for (int other = 0; other < kWarps; ++other) sum += by_warp[other][lane];
  out[first_row + lane] = sum;
}

void row_squares(const Call<ProjectRecord>& call) {
  const auto blocks_of = [](const ProjectRecord& job) { return job.shape.stack * ceil_div(job.shape.rows, kRows); };
  launch_jobs(call, row_squares_kernel, blocks_of, {kWarps * kWarpSize});
}

}  // namespace

ALTOPT_OPERATION(row_squares, ProjectRecord);

}  // namespace altopt
