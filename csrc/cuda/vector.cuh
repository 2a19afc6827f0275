// Runs of neighbouring elements, moved by the widest accesses that their address allows.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace altopt {

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

template <int N, class T>
__device__ __forceinline__ bool is_whole_run(const T* first, int64_t available) {
  return available >= N && reinterpret_cast<uintptr_t>(first) % alignof(Run<T, N>) == 0;
}

// Elements from `available` on are not read, and come back as zero bits.
template <int N, class T>
__device__ __forceinline__ Run<T, N> load_run(const T* first, int64_t available, int64_t stride = 1) {
  if (stride == 1 && is_whole_run<N>(first, available)) return *reinterpret_cast<const Run<T, N>*>(first);
  Run<T, N> run;
#pragma unroll
  for (int i = 0; i < N; ++i) run.at[i] = i < available ? first[i * stride] : T{};
  return run;
}

template <int N, class T>
__device__ __forceinline__ void store_run(T* first, const Run<T, N>& run, int64_t available, int64_t stride = 1) {
  if (stride == 1 && is_whole_run<N>(first, available)) {
    *reinterpret_cast<Run<T, N>*>(first) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < available) first[i * stride] = run.at[i];
  }
}

}  // namespace altopt
