// Converting moments between 8 bits and fp32.
#include "cuda/codec.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;

template <bool Encodes>
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ JobGrid<ConvertRecord> grid) {
  const auto place = grid.locate();
  const ConvertRecord& job = place.job;
  const int64_t first = (place.block * kThreads + threadIdx.x) * kRun, available = job.size - first;
  if (first / kBlockSize * kBlockSize >= job.size) return;  // Whole warps only: they shuffle.
  const Moments& moments = job.moments;
  if constexpr (Encodes) {
    const Values m = load_run<kRun>(job.m + first, available), v = load_run<kRun>(job.v + first, available);
    store_moment<true>(moments.m, moments.m_absmax, m, job.seed, first, available);
    store_moment<false>(moments.v, moments.v_absmax, v, job.seed, first, available);
  } else {
    store_run(job.m + first, load_moment<true>(moments.m, moments.m_absmax, first, available), available);
    store_run(job.v + first, load_moment<false>(moments.v, moments.v_absmax, first, available), available);
  }
}

int64_t blocks_of(const ConvertRecord& job) { return ceil_div(job.size, kThreads * kRun); }

void decode_moments(const Call<ConvertRecord>& call) {
  launch_jobs(call, convert_kernel<false>, blocks_of, {kThreads});
}

void encode_moments(const Call<ConvertRecord>& call) { launch_jobs(call, convert_kernel<true>, blocks_of, {kThreads}); }

}  // namespace

ALTOPT_OPERATION(decode_moments, ConvertRecord);
ALTOPT_OPERATION(encode_moments, ConvertRecord);

}  // namespace altopt
