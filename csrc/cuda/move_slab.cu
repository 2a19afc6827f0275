// The end of a back-projection: adds the residual to a slab of the product, then decays, moves and rounds the weight.
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;

__device__ __forceinline__ int64_t offset_in(const Matrices& matrices, int64_t matrix, int64_t row, int64_t column) {
  return matrix * matrices.stack_stride + row * matrices.row_stride + column * matrices.column_stride;
}

__global__ void __launch_bounds__(kThreads) move_slab_kernel(const SlabRecord job, uint32_t runs_per_row) {
  const uint32_t run = blockIdx.x * kThreads + threadIdx.x, line = run / runs_per_row;
  const int64_t matrix = line / uint32_t(job.rows), row = line % uint32_t(job.rows);
  if (matrix >= job.stack) return;
  const int64_t column = int64_t(run % runs_per_row) * kRun, available = job.columns - column;
  const auto load = [&](const Matrices& from) {
    return load_widened<kRun>(from.data, from.dtype, offset_in(from, matrix, row, column), available,
                              from.column_stride);
  };

  const auto weights = load(job.weight);
  auto update = load_run<kRun>(job.update + line * job.columns + column, available);
  if (job.grad.data) {
    const auto grad = load(job.grad), scale = load(job.scale);
#pragma unroll
    for (int i = 0; i < kRun; ++i) update.at[i] += scale.at[i] != 0 ? scale.at[i] * grad.at[i] : 0.0f;
  }
  const int64_t index = matrix * job.rows * job.columns + row * job.row_step + column * job.column_step;
  WeightMove(job.move, job.seed)
      .store(job.weight.data, job.weight.dtype, offset_in(job.weight, matrix, row, column), available,
             job.weight.column_stride, weights, update, uint32_t(index), uint32_t(job.column_step));
}

void move_slab(const Call<SlabRecord>& call) {
  for (const SlabRecord* job = call.records; job != call.records + call.count; ++job) {
    const int64_t runs_per_row = ceil_div(job->columns, kRun), runs = job->stack * job->rows * runs_per_row;
    if (runs > INT32_MAX) throw std::length_error("a slab is too large for one CUDA launch");
    launch(call, move_slab_kernel, unsigned(ceil_div(runs, kThreads)), {kThreads}, *job, uint32_t(runs_per_row));
  }
}

}  // namespace

ALTOPT_OPERATION(move_slab, SlabRecord);

}  // namespace altopt
