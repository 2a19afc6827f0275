// Row norms, the draw and the scaled gather of a sampled backward pass. A job's record is its kernel's argument.
#include <algorithm>

#include "common/sampling.h"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerBlock = kThreads / kWarpSize;
constexpr int kMostDrawThreads = 1024;

template <class Element>
constexpr int kRun = 16 / sizeof(Element);

// One warp for each row.
template <class Element>
__global__ void __launch_bounds__(kThreads) norms_kernel(const __grid_constant__ NormsRecord job) {
  const int64_t index = int64_t(blockIdx.x) * kRowsPerBlock + threadIdx.x / kWarpSize;
  if (index >= job.rows.height) return;
  const Element* row = job.rows.row<Element>(index);
  const int lane = threadIdx.x % kWarpSize;
  float squares = 0, largest = 0;
  for (int64_t column = lane * kRun<Element>; column < job.rows.width; column += kWarpSize * kRun<Element>) {
    const auto run = load_run<kRun<Element>>(row + column, job.rows.width - column);
#pragma unroll
    for (int i = 0; i < kRun<Element>; ++i) {
      const float x = widen(run.at[i]);
      squares += x * x;
      largest = fmaxf(largest, fabsf(x));
    }
  }
  squares = warp_reduce(squares, Sum{});
  largest = warp_reduce(largest, Max{});
  if (lane == 0) job.norms[index] = norm_from(squares, largest);
}

// One thread for each run of 16 bytes, so that a few long rows fill the device as well as many short ones.
template <class Element>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ GatherRecord job) {
  const int64_t runs = ceil_div(job.rows.width, kRun<Element>), place = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t index = place / runs, column = (place - index * runs) * kRun<Element>;
  if (index >= job.rows.height) return;
  auto run = load_run<kRun<Element>>(job.rows.row<Element>(index) + column, job.rows.width - column);
  if (job.scale) {
    const float scale = job.scale[index];
#pragma unroll
    for (int i = 0; i < kRun<Element>; ++i) store(&run.at[i], widen(run.at[i]) * scale);
  }
  store_run(static_cast<Element*>(job.out) + index * job.rows.width + column, run, job.rows.width - column);
}

// The sum of `value` over the threads before this one.
__device__ int64_t sum_before(int64_t value) {
  __shared__ int64_t by_warp[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int64_t running = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarpSize - 1) by_warp[warp] = running;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) running += by_warp[earlier];
  return running - value;
}

// Over the block: how many scores are `counted`, and the sums of those that are `summed`.
template <class Counted, class Summed>
__device__ __forceinline__ Tally tally(const DrawRecord& job, Counted counted, Summed summed) {
  Tally own;
  for (int64_t item = threadIdx.x; item < job.size; item += blockDim.x) {
    const double score = job.score(item);
    own.add(score, counted(score), summed(score));
  }
  return {block_reduce(own.count, Sum{}), block_reduce(own.sum, Sum{}), block_reduce(own.squares, Sum{})};
}

// One block: the scores are a few kilobytes, and every step needs a sum over all of them.
__global__ void __launch_bounds__(kMostDrawThreads) draw_kernel(const __grid_constant__ DrawRecord job) {
  const Tally all = tally(job, [](double score) { return score > 0; }, [](double) { return true; });
  if (!(all.sum < double(INFINITY))) {
    for (int64_t item = threadIdx.x; item < job.size; item += blockDim.x) job.poison(item);
    if (threadIdx.x == 0) *job.drawn = job.slots;
    return;
  }

  Multiplier multiplier = job.first_multiplier(all);
  const auto capped = [&](double score) { return multiplier.caps(score); };
  for (Tally now{0, all.sum, all.squares}; multiplier.improve(now);) {
    now = tally(job, capped, [&](double score) { return !capped(score); });
  }

  const int64_t stretch = ceil_div(job.size, blockDim.x), first = threadIdx.x * stretch;
  const int64_t end = first + stretch < job.size ? first + stretch : job.size;
  int64_t own = 0;
  for (int64_t item = first; item < end; ++item) own += multiplier.units(job.score(item));
  const int64_t count = job.count_drawn(block_reduce(own, Sum{}));
  int64_t before = sum_before(own);
  for (int64_t item = first; item < end; ++item) {
    const int64_t units = multiplier.units(job.score(item));
    job.place(item, units, before, count);
    before += units;
  }
  if (threadIdx.x == 0) *job.drawn = count;
}

void row_norms(const Call<NormsRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const NormsRecord& job) {
    with_dtype(job.rows.dtype, [&](auto element) {
      launch(call, norms_kernel<decltype(element)>, unsigned(ceil_div(job.rows.height, kRowsPerBlock)), {kThreads}, job);
    });
  });
}

void draw(const Call<DrawRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const DrawRecord& job) {
    const int64_t threads = std::min<int64_t>(kMostDrawThreads, ceil_div(job.size, 4 * kWarpSize) * kWarpSize);
    launch(call, draw_kernel, 1, {unsigned(threads)}, job);
  });
}

void gather_rows(const Call<GatherRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const GatherRecord& job) {
    with_dtype(job.rows.dtype, [&](auto element) {
      using Element = decltype(element);
      const int64_t runs = job.rows.height * ceil_div(job.rows.width, kRun<Element>);
      launch(call, gather_kernel<Element>, unsigned(ceil_div(runs, kThreads)), {kThreads}, job);
    });
  });
}

}  // namespace

ALTOPT_OPERATION(row_norms, NormsRecord);
ALTOPT_OPERATION(draw, DrawRecord);
ALTOPT_OPERATION(gather_rows, GatherRecord);

}  // namespace altopt
