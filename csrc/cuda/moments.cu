// Converting moments between 8 bits and fp32.
#include "common/resting.h"
#include "cuda/codec.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;

// The whole warp calls it. `rests` has a bit for each of this thread's elements.
template <bool Signed>
__device__ __forceinline__ void store_beside_resting(void* data, float* absmax, Values values, unsigned rests,
                                                     const Seed& seed, int64_t first, int64_t available) {
  uint8_t* const run = static_cast<uint8_t*>(data) + first;
  const auto old_codes = load_run<kRun>(run, available);
  const float old = absmax[first / kBlockSize];
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] = rests >> i & 1 ? fminf(fabsf(values.at[i]), old) : values.at[i];
  const float largest = block_absmax(values);
  const float scale = __any_sync(kWholeWarp, rests) ? scale_in_octaves(old, largest) : largest;
  const Carry<Signed> carried(old, scale);
  auto codes = encode_run<Signed>(values, scale, seed, first);
#pragma unroll
  for (int i = 0; i < kRun; ++i) codes.at[i] = rests >> i & 1 ? carried(old_codes.at[i]) : codes.at[i];
  store_run(run, codes, available);
  __syncwarp();  // Every lane has read the old scale.
  if (threadIdx.x % kWarpSize == 0) absmax[first / kBlockSize] = scale;
}

template <bool Encodes>
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ JobGrid<ConvertRecord> grid) {
  const auto place = grid.locate();
  const ConvertRecord& job = place.job;
  const int64_t first = (place.block * kThreads + threadIdx.x) * kRun, available = job.size - first;
  if (first / kBlockSize * kBlockSize >= job.size) return;  // Whole warps only: they shuffle.
  const Moments& moments = job.moments;
  const Values old_m = load_moment<true>(moments.m, moments.m_absmax, first, available);
  const Values old_v = load_moment<false>(moments.v, moments.v_absmax, first, available);
  if constexpr (Encodes) {
    const Values m = load_run<kRun>(job.m + first, available), v = load_run<kRun>(job.v + first, available);
    unsigned rests = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      rests |= unsigned(m.at[i] == old_m.at[i] && v.at[i] == old_v.at[i] && v.at[i] > 0) << i;
    }
    store_beside_resting<true>(moments.m, moments.m_absmax, m, rests, job.seed, first, available);
    store_beside_resting<false>(moments.v, moments.v_absmax, v, rests, job.seed, first, available);
  } else {
    store_run(job.m + first, old_m, available);
    store_run(job.v + first, old_v, available);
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
