// Stands in for CUDA's header of this name, so that g++ compiles unchanged .cu files and runs them on CPU memory.
#pragma once

#include <math.h>

#include <map>
#include <mutex>
#include <tuple>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define __constant__ static
#define ALTOPT_DYNAMIC_SHARED(name) unsigned char* name = ::emulation::Scheduler::instance().dynamic_shared.data()

// Vector types. The build traps on a misaligned access, as a GPU does.

#define EMULATED_VECTORS(name, T)                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };              \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };        \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }      \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(uchar, unsigned char)
struct alignas(16) double2 { double x, y; };

// Barriers, shuffles and votes.

constexpr int warpSize = emulation::kLanes;

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  auto& scheduler = emulation::Scheduler::instance();
  scheduler.wait(emulation::State::kAtBarrier, line, 0, vote != 0);
  return scheduler.votes;
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(0, line); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return __syncthreads_count(vote, line) > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return __syncthreads_count(!vote, line) == 0; }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  auto& scheduler = emulation::Scheduler::instance();
  scheduler.wait(emulation::State::kAtWarpSync, line, mask, vote != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < warpSize; ++lane) ballot |= unsigned(scheduler.exchanged[lane] != 0) << lane;
  return ballot & scheduler.present;
}
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { __ballot_sync(mask, 0, line); }
inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) { return !!__ballot_sync(mask, vote, line); }
inline int __all_sync(unsigned mask, int vote, int line = __builtin_LINE()) { return !__ballot_sync(mask, !vote, line); }

namespace emulation {

inline int lane_in(int width) { return Scheduler::instance().lane() % width; }

// `source` counts within the caller's segment of `width` lanes; outside it, the caller keeps its own value.
template <class T>
T shuffle(unsigned mask, T value, int source, int width, int line) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  Scheduler& scheduler = Scheduler::instance();
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  scheduler.wait(State::kAtWarpSync, line, mask, word);
  if (source < 0 || source >= width) return value;
  source += scheduler.lane() - lane_in(width);
  if (!(scheduler.present >> source & 1)) scheduler.fail("shuffle from a lane that takes no part", line);
  memcpy(&value, &scheduler.exchanged[source], sizeof value);
  return value;
}

}  // namespace emulation

#define EMULATED_SHUFFLE(name, source)                                                             \
  template <class T>                                                                               \
  T name(unsigned mask, T value, int operand, int width = warpSize, int line = __builtin_LINE()) { \
    return emulation::shuffle(mask, value, source, width, line);                                   \
  }
EMULATED_SHUFFLE(__shfl_sync, operand & (width - 1))
EMULATED_SHUFFLE(__shfl_up_sync, emulation::lane_in(width) - operand)
EMULATED_SHUFFLE(__shfl_down_sync, emulation::lane_in(width) + operand)
EMULATED_SHUFFLE(__shfl_xor_sync, emulation::lane_in(width) ^ operand)

// Atomics (fibers are never preempted) and intrinsics.

template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }

template <class T> T atomicExch(T* at, std::decay_t<T> value) { return std::swap(*at, value), value; }
template <class T> T atomicAdd(T* at, std::decay_t<T> value) { return atomicExch(at, *at + value); }
template <class T> T atomicOr(T* at, std::decay_t<T> value) { return atomicExch(at, *at | value); }
template <class T> T atomicMax(T* at, std::decay_t<T> value) { return atomicExch(at, max(*at, value)); }
template <class T> T atomicMin(T* at, std::decay_t<T> value) { return atomicExch(at, min(*at, value)); }
template <class T> T atomicCAS(T* at, std::decay_t<T> old, std::decay_t<T> value) {
  return atomicExch(at, *at == old ? value : *at);
}

template <class T> T __ldg(const T* at) { return *at; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// Launching, within the limits of an sm_80 device.

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

inline std::mutex device_in_use;
inline std::map<const void*, size_t> raised_shared_limits;

inline cudaError_t refuse(const char* why) { return Scheduler::instance().fault = why, cudaErrorLaunchFailure; }

}  // namespace emulation

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return emulation::Scheduler::instance().fault.c_str(); }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  const std::lock_guard lock(emulation::device_in_use);
  if (bytes > 163 * 1024) return emulation::refuse("too much shared memory");
  emulation::raised_shared_limits[reinterpret_cast<const void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... given) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes at most 4 KB of arguments");
  const std::lock_guard lock(emulation::device_in_use);
  const dim3 grid = config->gridDim, block = config->blockDim;
  const unsigned threads = block.x * block.y * block.z;
  if (!threads || threads > 1024 || block.z > 64 || !grid.x || !grid.y || !grid.z || grid.x > INT32_MAX ||
      grid.y > 65535 || grid.z > 65535) {
    return emulation::refuse("invalid grid or block size");
  }
  const size_t raised = emulation::raised_shared_limits[reinterpret_cast<const void*>(kernel)];
  if (config->dynamicSmemBytes > (raised ? raised : 48 * 1024)) return emulation::refuse("too much shared memory");
  const std::tuple<Parameters...> arguments(given...);
  auto& scheduler = emulation::Scheduler::instance();
  scheduler.run_grid(grid, block, config->dynamicSmemBytes, [&] { std::apply(kernel, arguments); });
  return scheduler.fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}
