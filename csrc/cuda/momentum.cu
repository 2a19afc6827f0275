// Muon's momentum. A warp owns 256 values, which are one block of 8-bit codes, or four of 4-bit ones.
#include "cuda/codec.cuh"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kNibbleBlock = 64, kTopNibble = 7;

// Over the neighbouring lanes that share a block of `block` values.
template <class Combine>
__device__ __forceinline__ float reduce_in_block(float value, int block, Combine combine) {
  for (int distance = block / kRun / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ float absmax_of(const Values& values, int block) {
  float largest = kSmallestAbsmax;
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = fmaxf(largest, fabsf(values.at[i]));
  return reduce_in_block(largest, block, Max{});
}

__device__ __forceinline__ Values load_nibbles(const MomentumRecord& job, int64_t first, int64_t available) {
  const auto codes = load_run<kRun / 2>(static_cast<const uint8_t*>(job.momentum) + first / 2, available / 2);
  const float step = available > 0 ? job.absmax[first / kNibbleBlock] * (1.0f / kTopNibble) : 0.0f;
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] = float(((codes.at[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8) * step;
  return values;
}

// The whole warp calls it.
__device__ __forceinline__ void store_nibbles(const MomentumRecord& job, const Values& values, int64_t first,
                                              int64_t available) {
  const float largest = absmax_of(values, kNibbleBlock), scale = kTopNibble / largest;
  const uint32_t key = stream_key(job.seed.position, job.seed.step, kMomentRounding);
  Run<uint8_t, kRun / 2> codes{};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float share = float(random_bits(key, uint32_t(job.seed.offset + first + i)) & 0xFFFFu) * 0x1p-16f;
    const int level = int(fminf(fabsf(values.at[i]) * scale + share, kTopNibble));
    codes.at[i / 2] |= uint8_t(((values.at[i] < 0 ? -level : level) & 15) << i % 2 * 4);
  }
  store_run(static_cast<uint8_t*>(job.momentum) + first / 2, codes, available / 2);
  __syncwarp();  // Every lane has read the old maximum.
  if (first % kNibbleBlock == 0 && available > 0) job.absmax[first / kNibbleBlock] = largest;
}

__global__ void __launch_bounds__(kThreads) momentum_kernel(const __grid_constant__ JobGrid<MomentumRecord> grid) {
  const auto place = grid.locate();
  const MomentumRecord& job = place.job;
  const int64_t first = (place.block * kThreads + threadIdx.x) * kRun, available = job.size - first;
  if (first / kBlockSize * kBlockSize >= job.size) return;  // Whole warps only: they shuffle.
  const bool is_packed = job.bits == 4;
  const Values grad = load_widened<kRun>(job.grad, job.grad_dtype, first, available);
  Values direction, m = is_packed ? load_nibbles(job, first, available)
                                  : load_moment<true>(job.momentum, job.absmax, first, available);
  const float gain = float(1 - job.beta), lookahead = job.nesterov ? gain : 0.0f;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float g = grad.at[i];
    const bool usable = g * g <= kLargestFloat;
    m.at[i] += usable ? gain * (g - m.at[i]) : 0.0f;
    direction.at[i] = usable ? m.at[i] + lookahead * (g - m.at[i]) : 0.0f;
    if (!usable) *job.skipped = 1;
  }
  if (is_packed) {
    store_nibbles(job, m, first, available);
  } else {
    store_moment<true>(job.momentum, job.absmax, m, job.seed, first, available);
  }

  const int block = is_packed ? kNibbleBlock : kBlockSize;
  const float largest = absmax_of(direction, block);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) sum += (direction.at[i] / largest) * (direction.at[i] / largest);
  sum = reduce_in_block(sum, block, Sum{});
  if (first % block == 0 && available > 0) job.norms[first / block] = largest * sqrtf(sum);
  with_dtype(job.direction_dtype, [&](auto element) {
    Run<decltype(element), kRun> rounded;
#pragma unroll
    for (int i = 0; i < kRun; ++i) store_weight(&rounded.at[i], direction.at[i], false, 0);
    store_run(static_cast<decltype(element)*>(job.direction) + first, rounded, available);
  });
}

int64_t blocks_of(const MomentumRecord& job) { return ceil_div(job.size, kThreads * kRun); }

void momentum_update(const Call<MomentumRecord>& call) { launch_jobs(call, momentum_kernel, blocks_of, {kThreads}); }

}  // namespace

ALTOPT_OPERATION(momentum_update, MomentumRecord);

}  // namespace altopt
