// GaLore's residual: a scale for each row, and the limit on how fast the residual's norm may grow.
#include <array>

#include "cpu/simd.h"

#include "common/operation.h"
#include "common/records.h"
#include "common/residual.h"
#include "cpu/parallel.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int64_t kTaskRows = 512;  // Fixed, so that the sums do not depend on the number of threads.

struct ResidualTask {
  const ResidualRecord* job;
  int64_t matrix;
  Range rows;  // Counted through the whole stack.
  std::array<double, 3> sums;
  float limit;
};

template <class Visit>
void for_each_matrix(const Call<ResidualRecord>& call, Visit visit) {
  for (const ResidualRecord* job = call.records; job < call.records + call.count; ++job) {
    for (int64_t matrix = 0; matrix < job->stack; ++matrix) visit(*job, matrix);
  }
}

void add_tasks(std::vector<ResidualTask>& tasks, const ResidualRecord& job, int64_t matrix, float limit = 1) {
  const Pieces rows(job.rows, kTaskRows, 1);
  for (int64_t piece = 0; piece < rows.count(); ++piece) {
    tasks.push_back({&job, matrix, {matrix * job.rows + rows[piece].begin, rows[piece].size}, {}, limit});
  }
}

void run_tasks(std::vector<ResidualTask>& tasks, int threads, void (*run)(ResidualTask&)) {
  int64_t elements = 0;
  for (const ResidualTask& task : tasks) elements += task.rows.size * task.job->rank;
  parallel_for(tasks.size(), useful_threads(threads, elements), [&](int64_t index) { run(tasks[index]); });
}

ALTOPT_INLINE float squared_norm(const float* values, int64_t size) {
  Floats sums{};
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) sums += load(values + at) * load(values + at);
  float sum = sum_of_lanes(sums);
  for (; at < size; ++at) sum += values[at] * values[at];
  return sum;
}

void measure_rows(ResidualTask& task) {
  const ResidualRecord& job = *task.job;
  std::array<double, 3> sums{};
  for (int64_t row = task.rows.begin; row < task.rows.end(); ++row) {
    const float inside = squared_norm(job.low_rank + row * job.rank, job.rank), whole = job.row_squares[row];
    job.row_scale[row] = 0;
    if (!is_finite(inside) || !is_finite(whole)) {
      sums[2] = INFINITY;
      continue;
    }
    const float ratio = sqrtf(squared_norm(job.direction + row * job.rank, job.rank)) / (sqrtf(inside) + kNormEps);
    const double scale = job.row_scale[row] = is_finite(ratio) ? ratio : 0.0f;
    const double outside = std::max(whole - inside, 0.0f);
    sums[0] += scale * scale * outside;
    sums[1] += outside;
    sums[2] += whole;
  }
  task.sums = sums;
}

void measure_residual(const Call<ResidualRecord>& call) {
  std::vector<ResidualTask> tasks;
  for_each_matrix(call, [&](const ResidualRecord& job, int64_t matrix) {
    std::fill_n(job.sums + 3 * matrix, 3, 0.0);
    add_tasks(tasks, job, matrix);
  });
  run_tasks(tasks, call.threads, measure_rows);
  for (const ResidualTask& task : tasks) {
    for (int sum = 0; sum < 3; ++sum) task.job->sums[3 * task.matrix + sum] += task.sums[sum];
  }
}

void fold_rows(ResidualTask& task) {
  const ResidualRecord& job = *task.job;
  const int64_t rank = job.rank;
  for (int64_t row = task.rows.begin; row < task.rows.end(); ++row) {
    const float scale = job.row_scale[row] *= task.limit;
    if (scale == 0) continue;
    const float* low_rank = job.low_rank + row * rank;
    float* direction = job.direction + row * rank;
    int64_t at = 0;
    for (; at + kLanes <= rank; at += kLanes) store(direction + at, load(direction + at) - scale * load(low_rank + at));
    for (; at < rank; ++at) direction[at] -= scale * low_rank[at];
  }
}

void fold_residual(const Call<ResidualRecord>& call) {
  std::vector<ResidualTask> tasks;
  for_each_matrix(call, [&](const ResidualRecord& job, int64_t matrix) {
    add_tasks(tasks, job, matrix, limit_growth(job, matrix));
  });
  run_tasks(tasks, call.threads, fold_rows);
}

ALTOPT_OPERATION(measure_residual, ResidualRecord);
ALTOPT_OPERATION(fold_residual, ResidualRecord);

}  // namespace
}  // namespace altopt
