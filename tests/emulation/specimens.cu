// Right and wrong kernels, on which the emulation itself is tested. `specimens NAME` prints what one computed.
#include <cstdio>
#include <map>
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"

using namespace altopt;

constexpr int kThreads = 96, kBlocks = 2;

__device__ float& result(float* out) { return out[blockIdx.x * kThreads + threadIdx.x]; }

template <bool Barrier>
__global__ void reverse(float* out) {
  float* shared = dynamic_shared<float>();
  shared[threadIdx.x] = threadIdx.x;
  if (Barrier) __syncthreads();
  result(out) = shared[kThreads - 1 - threadIdx.x];
}

__global__ void reduce(float* out) {
  result(out) = block_reduce(float(threadIdx.x), Sum{}) + block_reduce(float(threadIdx.x + blockIdx.x), Max{});
}

__global__ void shuffle(float* out) { result(out) = __shfl_down_sync(kWholeWarp, float(threadIdx.x), 3, 8); }

__global__ void vote(float* out) {
  const int in_block = __syncthreads_count(threadIdx.x < 40);
  result(out) = 100 * in_block + __popc(__ballot_sync(kWholeWarp, threadIdx.x < 40));
}

__global__ void divergent_barrier(float*) {
  if (threadIdx.x < 40) __syncthreads();
}

__global__ void divergent_shuffle(float* out) {
  if (threadIdx.x % 2) result(out) = __shfl_xor_sync(kWholeWarp, 1.0f, 2);
  __syncthreads();
}

__global__ void shuffle_from_exited(float* out) {
  if (threadIdx.x % 2) result(out) = __shfl_xor_sync(kWholeWarp, 1.0f, 1);
}

__global__ void stray_write(float* out) { (&result(out))[1] = 0; }

__global__ void misaligned(float* out) { *reinterpret_cast<float4*>(out + 1) = make_float4(1, 2, 3, 4); }

struct Counter {
  float* out;
  int64_t blocks;
};

__global__ void count_blocks(const __grid_constant__ JobGrid<Counter> grid) {
  const auto [job, block] = grid.locate();
  atomicAdd(job.out, block + 1.0f);
}

int main(int, char** arguments) {
  const std::map<std::string, void (*)(float*)> kernels = {
      {"barrier", reverse<true>},
      {"missing_barrier", reverse<false>},
      {"reduce", reduce},
      {"shuffle", shuffle},
      {"vote", vote},
      {"divergent_barrier", divergent_barrier},
      {"divergent_shuffle", divergent_shuffle},
      {"shuffle_from_exited", shuffle_from_exited},
      {"stray_write", stray_write},
      {"misaligned", misaligned},
  };
  const std::string name = arguments[1];
  std::vector<float> out(name == "jobs" ? 1200 : kBlocks * kThreads);
  std::vector<Counter> jobs;
  for (size_t i = 0; i < out.size(); ++i) jobs.push_back({&out[i], int64_t(i % 4)});
  const Call<Counter> call{jobs.data(), jobs.data(), int64_t(jobs.size()), 1, 0, nullptr};
  try {
    if (name == "jobs") {
      launch_jobs(call, count_blocks, [](const Counter& job) { return job.blocks; }, {1});
    } else {
      launch(call, kernels.at(name), kBlocks, {kThreads, kThreads * sizeof(float)}, out.data());
    }
  } catch (const std::runtime_error& error) {
    fputs(error.what(), stderr);
    return 1;
  }
  for (const float value : out) printf("%g\n", value);
}
