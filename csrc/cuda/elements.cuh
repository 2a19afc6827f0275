// Runs of weights and gradients whose dtype is known only at run time.
#pragma once

#include "common/random.h"
#include "common/records.h"
#include "common/storage.h"
#include "cuda/vector.cuh"

namespace altopt {

template <int N>
__device__ __forceinline__ Run<float, N> load_widened(const void* data, int64_t dtype, int64_t first,
                                                      int64_t available, int64_t stride = 1) {
  Run<float, N> values;
  with_dtype(dtype, [&](auto element) {
    const auto run = load_run<N>(static_cast<const decltype(element)*>(data) + first, available, stride);
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = widen(run.at[i]);
  });
  return values;
}

// A `Move`, ready to apply.
struct WeightMove {
  float lr, keep;
  bool stochastic;
  uint32_t key, offset;

  __device__ WeightMove(const Move& rule, const Seed& seed)
      : lr(float(rule.lr)),
        keep(float(rule.keep)),
        stochastic(rule.stochastic),
        key(stream_key(seed.position, seed.step, kWeightRounding)),
        offset(uint32_t(seed.offset)) {}

  // Moves, rounds and stores `weights`. The i-th has the row-major index `index + i * index_stride` in its job.
  template <int N>
  __device__ __forceinline__ void store(void* data, int64_t dtype, int64_t first, int64_t available, int64_t stride,
                                        const Run<float, N>& weights, const Run<float, N>& direction, uint32_t index,
                                        uint32_t index_stride) const {
    with_dtype(dtype, [&](auto element) {
      Run<decltype(element), N> run;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        store_weight(&run.at[i], moved_weight(weights.at[i], direction.at[i], lr, keep), stochastic,
                     random_bits(key, offset + index + i * index_stride));
      }
      store_run(static_cast<decltype(element)*>(data) + first, run, available, stride);
    });
  }
};

}  // namespace altopt
