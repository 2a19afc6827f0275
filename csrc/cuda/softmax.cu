// The softmax of each row, with its loss and its gradient. A block takes a row, and the record is its argument.
#include <algorithm>

#include "common/softmax.h"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace altopt {
namespace {

constexpr int kMostThreads = 512;

template <class Element>
constexpr int kRun = 16 / sizeof(Element);

// Calls `body(x, column)` for this thread's elements. With `Writes`, what it returns takes their place.
template <bool Writes, class Element, class Body>
__device__ __forceinline__ void for_each_element(Element* row, int64_t width, const Body& body) {
  for (int64_t first = threadIdx.x * kRun<Element>; first < width; first += blockDim.x * kRun<Element>) {
    auto run = load_run<kRun<Element>>(row + first, width - first);
#pragma unroll
    for (int i = 0; i < kRun<Element>; ++i) {
      if constexpr (Writes) {
        store(run.at + i, body(widen(run.at[i]), first + i));
      } else if (first + i < width) {
        body(widen(run.at[i]), first + i);
      }
    }
    if constexpr (Writes) store_run(row + first, run, width - first);
  }
}

template <class Element>
__global__ void __launch_bounds__(kMostThreads) softmax_kernel(const __grid_constant__ SoftmaxRecord job) {
  Element* row = static_cast<Element*>(job.products) + blockIdx.x * job.width;
  const int64_t target = job.targets[blockIdx.x];
  const float outer = job.outer, inner = job.inner, gain = job.gain;
  const auto capped = [=](float x) { return inner ? tanhf(inner * x) : x; };
  Summary summary;
  if (job.is_summarised) {
    summary = job.summary[blockIdx.x];
  } else {
    const bool has_target = target >= 0 && target < job.width;
    const float chosen = has_target ? widen(row[target]) : 0.0f;  // The reductions keep this ahead of every write.
    float top = -INFINITY, before = -INFINITY;
    for_each_element<false>(row, job.width, [&](float x, int64_t column) {
      top = fmaxf(top, x);
      if (column < target) before = fmaxf(before, x);
    });
    top = block_reduce(top, Max{});
    before = block_reduce(before, Max{});
    const float largest = capped(top);
    PowerSums<float> sums;
    for_each_element<false>(row, job.width, [&](float x, int64_t) {
      const float shifted = (capped(x) - largest) * outer;
      sums.add(shifted, expf(shifted));
    });
    sums = {block_reduce(sums.total, Sum{}), block_reduce(sums.weighted, Sum{}), block_reduce(sums.squares, Sum{}),
            block_reduce(sums.plain, Sum{})};
    summary = summary_of(job, sums, largest, has_target, (capped(chosen) - largest) * outer,
                         chosen == top && chosen > before);
    if (threadIdx.x == 0) job.summary[blockIdx.x] = summary;
  }
  for_each_element<true>(row, job.width, [&](float product, int64_t column) {
    const float x = capped(product);
    const float gradient = expf((x - summary.largest) * outer - summary.log_sum) - float(column == target);
    return gain * (inner ? gradient * (1 - x * x) : gradient);
  });
}

void softmax_gradient(const Call<SoftmaxRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const SoftmaxRecord& job) {
    with_dtype(job.dtype, [&](auto element) {
      using Element = decltype(element);
      const int64_t threads =
          std::min<int64_t>(kMostThreads, kWarpSize * ceil_div(job.width, kWarpSize * kRun<Element>));
      launch(call, softmax_kernel<Element>, dim3(unsigned(job.height)), {dim3(unsigned(threads))}, job);
    });
  });
}

ALTOPT_OPERATION(softmax_gradient, SoftmaxRecord);

}  // namespace
}  // namespace altopt
