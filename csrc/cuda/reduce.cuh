// Reductions in a fixed order, so that replicas stay bit-identical. Every thread takes part and gets the result.
#pragma once

#include <cuda_runtime.h>

namespace altopt {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {  // Ignores a NaN.
  template <class T>
  __device__ T operator()(T a, T b) const { return max(a, b); }
};

template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// For one-dimensional blocks of whole warps.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[kWarpSize];
  value = warp_reduce(value, combine);
  __syncthreads();  // An earlier reduction may still be reading.
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, by_warp[warp]);
  return value;
}

}  // namespace altopt
