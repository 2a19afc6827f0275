// Loading and storing moments. A warp owns a block of 256 values, so its absolute maximum takes only shuffles.
#pragma once

#include "common/codec.h"
#include "common/random.h"
#include "common/records.h"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace altopt {

constexpr int kRun = kBlockSize / kWarpSize;

using Values = Run<float, kRun>;

// Without `absmax` the moment is fp32. Elements from `available` on come back as zeros.
template <bool Signed>
__device__ __forceinline__ Values load_moment(const void* data, const float* absmax, int64_t first, int64_t available) {
  if (!absmax) return load_run<kRun>(static_cast<const float*>(data) + first, available);
  const auto codes = load_run<kRun>(static_cast<const uint8_t*>(data) + first, available);
  const float largest = absmax[first / kBlockSize];
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t code = Signed ? uint32_t(int8_t(codes.at[i])) : codes.at[i];
    values.at[i] = Codec<Signed>::template decode<float>(code, largest);
  }
  return values;
}

// The whole warp calls it.
__device__ __forceinline__ float block_absmax(const Values& values) {
  float largest = kSmallestAbsmax;
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = fmaxf(largest, fabsf(values.at[i]));
  return warp_reduce(largest, Max{});
}

template <bool Signed>
__device__ __forceinline__ Run<uint8_t, kRun> encode_run(const Values& values, float largest, const Seed& seed,
                                                         int64_t first) {
  const float scale = Codec<Signed>::kTop / largest;
  const uint32_t index = first % kBlockSize, stream = stream_key(seed.position, seed.step, kMomentRounding);
  const uint32_t key = Codec<Signed>::key(block_bits(stream, uint32_t(seed.offset + first) - index));
  Run<uint8_t, kRun> codes;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float value = values.at[i];
    const uint32_t level = Codec<Signed>::level(fabsf(value), scale, Codec<Signed>::pattern(index + i) ^ key);
    // A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
    codes.at[i] = Signed ? level | (value < 0 ? 0x80u : 0u) : level | (level == 0 && value > 0);
  }
  return codes;
}

// The whole warp calls it.
template <bool Signed>
__device__ __forceinline__ void store_moment(void* data, float* absmax, const Values& values, const Seed& seed,
                                             int64_t first, int64_t available) {
  if (!absmax) return store_run(static_cast<float*>(data) + first, values, available);
  const float largest = block_absmax(values);
  store_run(static_cast<uint8_t*>(data) + first, encode_run<Signed>(values, largest, seed, first), available);
  __syncwarp();  // Every lane has read the old maximum.
  if (threadIdx.x % kWarpSize == 0) absmax[first / kBlockSize] = largest;
}

}  // namespace altopt
