// Narrow weights to codes and back. Eight neighbouring threads share a block of weights, and the record is an argument.
#include <algorithm>

#include "common/narrow.h"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr int kRunsInBlock = kWeightsInBlock / kRun;

// This thread's run of weights. Those past the end of a row, or of the matrix, are not `available`.
template <class Element>
struct Place {
  uint32_t run;
  bool has_codes;
  Element* values;
  int64_t available;

  __device__ Place(const CodesRecord& job, uint32_t runs_in_row) : run(blockIdx.x * kThreads + threadIdx.x) {
    const uint32_t row = run / runs_in_row, column = run % runs_in_row * kRun;
    has_codes = row < job.height;
    available = has_codes ? job.width - column : 0;
    values = static_cast<Element*>(job.values) + (available > 0 ? row * job.width + column : 0);
  }
};

template <int Bits, class Element>
__global__ void __launch_bounds__(kThreads)
    encode_kernel(const __grid_constant__ CodesRecord job, uint32_t runs_in_row, float) {
  const Place<Element> place(job, runs_in_row);
  const auto values = load_run<kRun>(place.values, place.available);
  float scale = 0.0f;
#pragma unroll
  for (int i = 0; i < kRun; ++i) scale = fmaxf(scale, fabsf(widen(values.at[i])));
#pragma unroll
  for (int distance = kRunsInBlock / 2; distance > 0; distance /= 2) {
    scale = fmaxf(scale, __shfl_xor_sync(kWholeWarp, scale, distance));
  }
  if (!place.has_codes) return;
  if (place.run % kRunsInBlock == 0) store(static_cast<Element*>(job.scales) + place.run / kRunsInBlock, scale);
  const float inverse = inverse_of_scale(scale);
  Run<uint8_t, Bits> packed{};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t code = code_of<Bits, uint32_t>(widen(values.at[i]) * inverse);
    packed.at[i * Bits / 8] |= Bits == 4 && i % 2 == 0 ? code << 4 : code;
  }
  store_run(job.packed + int64_t(place.run) * Bits, packed, Bits);
}

template <int Bits, class Element>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(const __grid_constant__ CodesRecord job, uint32_t runs_in_row, float unit) {
  __shared__ float levels[16];  // Constant memory would serve one index at a time.
  if constexpr (Bits == 4) {
    constexpr Levels known = nf4_levels();
    if (threadIdx.x == 0) {
#pragma unroll
      for (int level = 0; level < 16; ++level) levels[level] = known.at[level];
    }
    __syncthreads();
  }
  const Place<Element> place(job, runs_in_row);
  if (place.available <= 0) return;
  const auto packed = load_run<Bits>(job.packed + int64_t(place.run) * Bits, Bits);
  unit = unit_of_block(job, unit, place.run / kRunsInBlock);
  Run<Element, kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint8_t code = packed.at[i * Bits / 8];
    store(values.at + i, (Bits == 8 ? float(int8_t(code)) : levels[i % 2 ? code & 15 : code >> 4]) * unit);
  }
  store_run(place.values, values, place.available);
}

template <bool Encodes>
void convert(const Call<CodesRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const CodesRecord& job) {
    with_dtype(job.dtype, [&](auto element) {
      using Element = decltype(element);
      const auto four = Encodes ? encode_kernel<4, Element> : decode_kernel<4, Element>;
      const auto eight = Encodes ? encode_kernel<8, Element> : decode_kernel<8, Element>;
      const int64_t runs_in_row = ceil_div(job.width, kWeightsInBlock) * kRunsInBlock;
      const dim3 grid(unsigned(ceil_div(job.height * runs_in_row, kThreads)));
      launch(call, job.bits == 4 ? four : eight, grid, {kThreads}, job, uint32_t(runs_in_row), unit_of(job));
    });
  });
}

void encode_weights(const Call<CodesRecord>& call) { convert<true>(call); }
void decode_weights(const Call<CodesRecord>& call) { convert<false>(call); }

ALTOPT_OPERATION(encode_weights, CodesRecord);
ALTOPT_OPERATION(decode_weights, CodesRecord);

}  // namespace
}  // namespace altopt
