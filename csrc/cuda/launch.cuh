// Launching kernels on the call's device and stream. There is no <<< >>>, so a C++ compiler can emulate them.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/operation.h"
#include "common/portability.h"

#ifndef ALTOPT_DYNAMIC_SHARED
#define ALTOPT_DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]
#endif

namespace altopt {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("a CUDA kernel of altopt failed: ") + cudaGetErrorString(status));
}

struct BlockShape {
  dim3 threads;
  size_t shared_bytes = 0;  // For `dynamic_shared`.
};

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  ALTOPT_DYNAMIC_SHARED(dynamic_shared_bytes);
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// An empty grid launches nothing.
template <class Record, class... Parameters, class... Arguments>
void launch(const Call<Record>& call, void (*kernel)(Parameters...), dim3 grid, BlockShape block,
            const Arguments&... arguments) {
  if (!grid.x || !grid.y || !grid.z) return;
  check_cuda(cudaSetDevice(call.device));
  if (block.shared_bytes > 32 * 1024) {  // The default limit of 48 KB counts static shared memory too.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(block.shared_bytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block.threads;
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(call.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Record>
struct JobBlock {
  const Record& job;
  int64_t block;  // Counts from 0 in each job.
};

// Which blocks serve which job. A kernel takes it first, as `const __grid_constant__ JobGrid<Record> grid`.
template <class Record>
struct JobGrid {
  static constexpr int kCapacity = 512;

  const Record* records;
  int count;
  uint32_t first_block[kCapacity];

  __device__ __forceinline__ JobBlock<Record> locate() const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return {records[low], blockIdx.x - first_block[low]};
  }
};

// Gives each job `blocks_of(record)` blocks, which may be none, in one launch for every 512 jobs.
template <class Record, class BlocksOf, class... Parameters, class... Arguments>
void launch_jobs(const Call<Record>& call, void (*kernel)(JobGrid<Record>, Parameters...), BlocksOf blocks_of,
                 BlockShape block, const Arguments&... arguments) {
  for (int64_t next = 0; next < call.count;) {
    JobGrid<Record> grid{call.device_records + next, 0, {}};
    int64_t blocks = 0;
    while (next < call.count && grid.count < JobGrid<Record>::kCapacity) {
      grid.first_block[grid.count++] = uint32_t(blocks);
      blocks += blocks_of(call.records[next++]);
    }
    if (blocks > INT32_MAX) throw std::length_error("too many blocks for one CUDA launch");
    launch(call, kernel, dim3(unsigned(blocks)), block, grid, arguments...);
  }
}

}  // namespace altopt
