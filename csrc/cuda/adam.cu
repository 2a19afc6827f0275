// The Adam update. A warp owns a block of 256 values, so its absolute maximum takes only shuffles.
#include "common/codec.h"
#include "common/random.h"
#include "common/records.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = kBlockSize / kWarpSize;
constexpr int kRounds = 4;  // Each thread block takes this many turns, to spread the cost of finding its job.
constexpr int kSpan = kThreads * kRun * kRounds;

using Values = Run<float, kRun>;

// The decoded maps, signed then unsigned: one read of shared memory instead of a dozen instructions.
struct CodeTables {
  float m[256], v[256];
};
static_assert(kThreads == 256, "each thread fills one entry of the code tables");

__device__ __forceinline__ Values load_moment(const void* data, const float* absmax, const float* table, int64_t first,
                                              int64_t available) {
  if (!absmax) return load_run<kRun>(static_cast<const float*>(data) + first, available);
  const auto codes = load_run<kRun>(static_cast<const uint8_t*>(data) + first, available);
  const float scale = absmax[first / kBlockSize];
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] = i < available ? table[codes.at[i]] * scale : 0.0f;
  return values;
}

__device__ __forceinline__ float block_absmax(const Values& values) {
  float largest = kSmallestNormal;  // Keeps the reciprocal finite.
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = fmaxf(largest, fabsf(values.at[i]));
  return warp_reduce(largest, Max{});
}

__device__ __forceinline__ void store_moments(const AdamRecord& job, const Values& m, const Values& v, int64_t first,
                                              int64_t available) {
  if (!job.m_absmax) {
    store_run(static_cast<float*>(job.m) + first, m, available);
    store_run(static_cast<float*>(job.v) + first, v, available);
    return;
  }
  const float m_absmax = block_absmax(m), v_absmax = block_absmax(v);
  const float m_inverse = 1 / m_absmax, v_inverse = 1 / v_absmax;
  const uint32_t key = stream_key(job.origin.position, job.origin.step, kMomentRounding);
  const uint32_t element = job.origin.offset + first, bits = block_bits(key, element - first % kBlockSize);
  Run<uint8_t, kRun> m_codes, v_codes;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    m_codes.at[i] = encode_signed(m.at[i], m_inverse, noise_fraction(moment_noise<true>(bits, element + i)));
    v_codes.at[i] = encode_unsigned(v.at[i], v_inverse, noise_fraction(moment_noise<false>(bits, element + i)));
  }
  store_run(static_cast<uint8_t*>(job.m) + first, m_codes, available);
  store_run(static_cast<uint8_t*>(job.v) + first, v_codes, available);
  __syncwarp();  // Every lane has read the old maxima.
  if (threadIdx.x % kWarpSize == 0) {
    job.m_absmax[first / kBlockSize] = m_absmax;
    job.v_absmax[first / kBlockSize] = v_absmax;
  }
}

__global__ void __launch_bounds__(kThreads, 3) adam_kernel(const __grid_constant__ JobGrid<AdamRecord> grid) {
  // Both live in shared memory, where the compiler knows that no store to a tensor changes them.
  __shared__ CodeTables tables;
  __shared__ AdamRecord job;
  const auto place = grid.locate();
  if (threadIdx.x == 0) job = place.job;
  tables.m[threadIdx.x] = decode_signed(threadIdx.x);
  tables.v[threadIdx.x] = decode_unsigned(threadIdx.x);
  __syncthreads();

  const AdamRule rule = job.rule();
  const float grad_scale = job.grad_scale ? *job.grad_scale : 1.0f;
  const WeightMove move(job.move, job.origin);
  bool usable = true;
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int64_t first = place.block * kSpan + (round * kThreads + threadIdx.x) * kRun;
    if (first / kBlockSize * kBlockSize >= job.size) break;  // Whole warps only: they shuffle.
    const int64_t available = job.size - first;
    Values values = load_widened<kRun>(job.grad, job.grad_dtype, first, available), weights{};
    if (job.moves_weight) weights = load_widened<kRun>(job.target, job.target_dtype, first, available);
    Values m = load_moment(job.m, job.m_absmax, tables.m, first, available);
    Values v = load_moment(job.v, job.v_absmax, tables.v, first, available);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values.at[i] = adam_direction(i < available ? values.at[i] * grad_scale : 0.0f, m.at[i], v.at[i], rule, usable);
    }
    if (job.moves_weight) {
      move.store(job.target, job.target_dtype, first, available, 1, weights, values, uint32_t(first), 1);
    } else {
      store_run(static_cast<float*>(job.target) + first, values, available);
    }
    store_moments(job, m, v, first, available);
  }
  if (!usable) *job.skipped = 1;
}

void adam_update(const Call<AdamRecord>& call) {
  launch_jobs(call, adam_kernel, [](const AdamRecord& job) { return ceil_div(job.size, kSpan); }, {kThreads});
}

}  // namespace

ALTOPT_OPERATION(adam_update, AdamRecord);

}  // namespace altopt
