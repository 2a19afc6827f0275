// The LoRA step: at most nine launches, however many pairs there are. The grid's x is the pair, and the blocks along y
// take that pair's items in turn.
#include <algorithm>

#include "common/lora.h"
#include "common/storage.h"
#include "cuda/launch.cuh"

namespace altopt {
namespace {

constexpr int kThreads = 256;
constexpr int kGramTile = 16;  // One thread for each entry.
constexpr int kGramDepth = 128;
constexpr int kUpdateTile = 4096;
constexpr int kColumnsPerThread = 4;
static_assert(kGramTile * kGramTile == kThreads && kMaxRank <= kThreads);

ALTOPT_INLINE int gram_splits(int rank) { return rank > 64 ? 1 : 8 / ((rank + 15) / 16); }
ALTOPT_INLINE int tile_columns(int rank) { return kUpdateTile / rank / 16 * 16; }

// One expert's working memory; see `PairJob.scratch_size` in altopt/kernels/lora/spec.py.
struct Scratch {
  double* start;
  int entries;

  __device__ Scratch(const PairRecord& pair, int64_t expert) : entries(int(pair.rank * pair.rank)) {
    start = pair.scratch + expert * (1 + pair.preconditioned * (2 + gram_splits(int(pair.rank))) * entries);
  }
  __device__ double& used() const { return *start; }
  __device__ double* inverse(int side) const { return start + 1 + side * entries; }
  __device__ double* gram(int split) const { return start + 1 + (2 + split) * entries; }
};

__device__ __forceinline__ bool is_idle(const PairRecord& pair, const Scratch& scratch) {
  return pair.experts > 1 && scratch.used() == 0;
}

// Which preconditioners a launch computes: A's, or B's before or after A has moved.
struct Stage {
  int side;
  bool simultaneous;

  ALTOPT_INLINE bool includes(const PairRecord& pair) const {
    const bool is_due = side == kSideA || bool(pair.simultaneous) == simultaneous;
    return is_due && pair.preconditioned && pair.factors[side].grad;
  }
};

__host__ __device__ inline int64_t usage_items(const PairRecord& pair) { return pair.experts > 1 ? pair.experts : 0; }

__host__ __device__ inline int64_t gram_items(const PairRecord& pair, Stage stage) {
  const int64_t tiles = ceil_div(pair.rank, kGramTile);
  return stage.includes(pair) ? pair.experts * gram_splits(int(pair.rank)) * tiles * tiles : 0;
}

__host__ __device__ inline int64_t inverse_items(const PairRecord& pair, Stage stage) {
  return stage.includes(pair) ? pair.experts : 0;
}

__host__ __device__ inline int64_t update_items(const PairRecord& pair, int side) {
  const FactorRecord& factor = pair.factors[side];
  return factor.grad ? pair.experts * ceil_div(factor.length, tile_columns(int(pair.rank))) : 0;
}

__device__ __forceinline__ float read(const void* tensor, int64_t dtype, int64_t at) {
  float value;
  with_dtype(dtype, [&](auto type) { value = widen(static_cast<const decltype(type)*>(tensor)[at]); });
  return value;
}

// One expert's factor as a (rank, length) matrix.
struct Matrix {
  int64_t start, row_stride, column_stride;

  __device__ Matrix(const PairRecord& pair, int side, int64_t expert) {
    const ExpertSpan span = pair.span(side, expert);
    start = span.start;
    row_stride = side == kSideA ? pair.factors[side].length : span.spacing;
    column_stride = side == kSideA ? 1 : pair.rank * span.spacing;
  }
  __device__ int64_t at(int row, int64_t column) const { return start + row * row_stride + column * column_stride; }
};

// Copies `rows` × `columns` elements from `first` to shared memory, neighbouring threads reading neighbours.
__device__ __forceinline__ void stage_tile(const void* tensor, int64_t dtype, const Matrix& matrix, int side,
                                           int64_t first, int rows, int columns, double* tile, int pitch) {
  const int inner = side == kSideA ? columns : rows;
  with_dtype(dtype, [&](auto type) {
    const auto* __restrict__ from = static_cast<const decltype(type)*>(tensor) + first;
#pragma unroll 4
    for (int index = threadIdx.x; index < rows * columns; index += kThreads) {
      const int slow = index / inner, fast = index - slow * inner;
      const int row = side == kSideA ? slow : fast, column = side == kSideA ? fast : slow;
      tile[row * pitch + column] = widen(from[row * matrix.row_stride + column * matrix.column_stride]);
    }
  });
}

// Finds which packed experts have a gradient, and counts their step. A used one shows in its first elements.
__global__ void __launch_bounds__(kThreads, 2) usage_kernel(const PairRecord* __restrict__ pairs) {
  const PairRecord& pair = pairs[blockIdx.x];
  for (int64_t expert = blockIdx.y; expert < usage_items(pair); expert += gridDim.y) {
    bool used = false;
    for (int side = 0; side < 2; ++side) {
      const FactorRecord& factor = pair.factors[side];
      const ExpertSpan span = pair.span(side, expert);
      for (int64_t first = 0; factor.grad && !used && first < span.size; first += kUpdateTile) {
        bool nonzero = false;
#pragma unroll 4
        for (int64_t index = first + threadIdx.x; index < min(first + kUpdateTile, span.size); index += kThreads) {
          nonzero |= read(factor.grad, factor.grad_dtype, span.at(index)) != 0;
        }
        used = __syncthreads_or(nonzero);
      }
    }
    if (threadIdx.x == 0) Scratch(pair, expert).used() = used;
    if (threadIdx.x < 2 && used && pair.factors[threadIdx.x].steps) ++pair.factors[threadIdx.x].steps[expert];
  }
}

// The lower tiles of the partner's Gram matrix, in `gram_splits` parts.
__global__ void __launch_bounds__(kThreads, 3) gram_kernel(const PairRecord* __restrict__ pairs, Stage stage) {
  constexpr int kPitch = kGramDepth + 1;
  __shared__ double upper[kGramTile * kPitch], lower[kGramTile * kPitch];
  const PairRecord& pair = pairs[blockIdx.x];
  const int side = 1 - stage.side, rank = int(pair.rank);
  const FactorRecord& partner = pair.factors[side];
  const int tiles = int(ceil_div(rank, kGramTile)), splits = gram_splits(rank), items = int(gram_items(pair, stage));
  const int row = threadIdx.x / kGramTile, column = threadIdx.x % kGramTile;
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const int left = item % tiles * kGramTile, top = item / tiles % tiles * kGramTile;
    const int split = item / (tiles * tiles) % splits, expert = item / (tiles * tiles * splits);
    const Scratch scratch(pair, expert);
    if (left > top || is_idle(pair, scratch)) continue;
    const Matrix matrix(pair, side, expert);
    const int rows = min(kGramTile, rank - top);
    const bool inside = row < rows && left + column < rank;
    const double* others = left == top ? lower : upper;
    double sum = 0;
    for (int64_t first = split * kGramDepth; first < partner.length; first += splits * kGramDepth) {
      const int depth = int(min(int64_t{kGramDepth}, partner.length - first));
      __syncthreads();
      stage_tile(partner.weight, partner.weight_dtype, matrix, side, matrix.at(top, first), rows, depth, lower, kPitch);
      if (left != top) {
        stage_tile(partner.weight, partner.weight_dtype, matrix, side, matrix.at(left, first), kGramTile, depth, upper,
                   kPitch);
      }
      __syncthreads();
#pragma unroll 8
      for (int inner = 0; inner < (inside ? depth : 0); ++inner) {
        sum += lower[row * kPitch + inner] * others[column * kPitch + inner];
      }
    }
    if (inside) scratch.gram(split)[(top + row) * rank + left + column] = sum;
  }
}

__device__ __forceinline__ double gram_entry(const Scratch& scratch, int rank, int row, int column) {
  double sum = 0;
  for (int split = 0; split < gram_splits(rank); ++split) {
    sum += scratch.gram(split)[max(row, column) * rank + min(row, column)];
  }
  return sum;
}

// Inverts the damped Gram matrix by sweeping each pivot in turn, and once more if the damping must be raised.
__global__ void __launch_bounds__(kThreads, 2) inverse_kernel(const PairRecord* __restrict__ pairs, Stage stage) {
  __shared__ double diagonal[kMaxRank], pivot_row[kMaxRank], pivot_column[kMaxRank];
  const PairRecord& pair = pairs[blockIdx.x];
  const int rank = int(pair.rank), thread = threadIdx.x;
  for (int64_t expert = blockIdx.y; expert < inverse_items(pair, stage); expert += gridDim.y) {
    const Scratch scratch(pair, expert);
    if (is_idle(pair, scratch)) continue;
    double* inverse = scratch.inverse(stage.side);
    double damping = pair.damping;
    __syncthreads();
    if (thread < rank) diagonal[thread] = gram_entry(scratch, rank, thread, thread);
    for (int attempt = 0; attempt < 2; ++attempt) {
      for (int index = thread; index < rank * rank; index += kThreads) {
        const int row = index / rank, column = index % rank;
        inverse[index] = gram_entry(scratch, rank, row, column) + (row == column ? damping : 0);
      }
      bool sound = true;
      for (int pivot = 0; pivot < rank; ++pivot) {
        __syncthreads();
        if (thread < rank) {
          pivot_row[thread] = (thread == pivot ? 1 : inverse[pivot * rank + thread]) / inverse[pivot * rank + pivot];
          pivot_column[thread] = inverse[thread * rank + pivot];
        }
        __syncthreads();
        sound &= is_sound_pivot(pivot_column[pivot], diagonal[pivot] + damping);
#pragma unroll 4
        for (int index = thread; index < rank * rank; index += kThreads) {
          const int row = index / rank, column = index % rank;
          const double entry = column == pivot ? 0 : inverse[index];
          inverse[index] = row == pivot ? pivot_row[column] : entry - pivot_column[row] * pivot_row[column];
        }
      }
      if (sound) break;
      double largest = 0;
      for (int row = 0; row < rank; ++row) largest = max(largest, diagonal[row]);
      damping = raised_damping(damping, largest);
    }
  }
}

// Preconditions a tile of whole columns of the gradient, and steps them.
__global__ void __launch_bounds__(kThreads, 2) update_kernel(const PairRecord* __restrict__ pairs, int side) {
  __shared__ double tile[kUpdateTile + kMaxRank];
  __shared__ FactorRecord factor;  // Here the compiler knows that no store to a tensor changes it.
  __shared__ Gains gains;
  __shared__ uint32_t key;
  const PairRecord& pair = pairs[blockIdx.x];
  const int items = int(update_items(pair, side));
  if (int(blockIdx.y) >= items) return;
  if (threadIdx.x == 0) factor = pair.factors[side];
  const int rank = int(pair.rank), width = tile_columns(rank), pitch = width + 1, tiles = items / int(pair.experts);
  const bool preconditioned = pair.preconditioned;
  bool usable = true;
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const int expert = item / tiles;
    const Scratch scratch(pair, expert);
    if (is_idle(pair, scratch)) continue;
    __syncthreads();
    const Matrix matrix(pair, side, expert);
    const int64_t first = int64_t(item % tiles) * width;
    const int columns = int(min(int64_t{width}, factor.length - first));
    const int part = int(ceil_div(columns, kColumnsPerThread));
    stage_tile(factor.grad, factor.grad_dtype, matrix, side, matrix.at(0, first), rank, columns, tile, pitch);
    if (threadIdx.x == 0) {
      gains = factor.gains_of(expert);
      key = stream_key(factor.seed.position, factor.step_of(expert), kWeightRounding);
    }
    __syncthreads();
    const double* inverse = scratch.inverse(side);
    for (int index = threadIdx.x; index < rank * part; index += kThreads) {
      const int row = side == kSideA ? index / part : index % rank;
      const int column = side == kSideA ? index % part : index / rank;
      const int64_t start = matrix.at(row, first + column), stride = part * matrix.column_stride;
      float weight[kColumnsPerThread] = {}, m[kColumnsPerThread] = {}, v[kColumnsPerThread] = {};
      double sums[kColumnsPerThread];
#pragma unroll
      for (int i = 0; i < kColumnsPerThread; ++i) {
        sums[i] = preconditioned ? 0 : tile[row * pitch + column + i * part];
        if (column + i * part >= columns) continue;
        weight[i] = read(factor.weight, factor.weight_dtype, start + i * stride);
        if (factor.m) m[i] = factor.m[start + i * stride], v[i] = factor.v[start + i * stride];
      }
#pragma unroll 4
      for (int inner = 0; inner < (preconditioned ? rank : 0); ++inner) {
        const double entry = inverse[inner * rank + row];
#pragma unroll
        for (int i = 0; i < kColumnsPerThread; ++i) sums[i] += entry * tile[inner * pitch + column + i * part];
      }
#pragma unroll
      for (int i = 0; i < kColumnsPerThread; ++i) {
        if (column + i * part >= columns) continue;
        const int64_t at = start + i * stride;
        const float grad = float(sums[i]);
        const float direction =
            factor.m ? adam_direction(grad, m[i], v[i], gains, usable) : sgd_direction(grad, usable);
        if (factor.m) factor.m[at] = m[i], factor.v[at] = v[i];
        const float moved = moved_weight(weight[i], direction, float(factor.move.lr), float(factor.move.keep));
        const uint32_t noise = random_bits(key, uint32_t(factor.seed.offset + at));
        with_dtype(factor.weight_dtype, [&](auto type) {
          store_weight(static_cast<decltype(type)*>(factor.weight) + at, moved, factor.move.stochastic, noise);
        });
      }
    }
  }
  if (!usable) pair.skipped[side] = 1;
}

template <class... Arguments>
void launch_items(const Call<PairRecord>& call, void (*kernel)(const PairRecord*, Arguments...),
                  int64_t (*items)(const PairRecord&, Arguments...), Arguments... arguments) {
  int64_t most = 0;
  for (int64_t index = 0; index < call.count; ++index) most = std::max(most, items(call.records[index], arguments...));
  // One long tensor among many short ones must not give them all its number of blocks, which would idle.
  const int64_t blocks = std::min(most, std::max<int64_t>(64, 32768 / call.count));
  launch(call, kernel, dim3(unsigned(call.count), unsigned(blocks)), {kThreads}, call.device_records, arguments...);
}

void step_pairs(const Call<PairRecord>& call) {
  const auto precondition = [&](Stage stage) {
    launch_items(call, gram_kernel, gram_items, stage);
    launch_items(call, inverse_kernel, inverse_items, stage);
  };
  launch_items(call, usage_kernel, usage_items);
  precondition({kSideA, false});
  precondition({kSideB, true});
  launch_items(call, update_kernel, update_items, int{kSideA});
  precondition({kSideB, false});
  launch_items(call, update_kernel, update_items, int{kSideB});
}

}  // namespace

ALTOPT_OPERATION(step_pairs, PairRecord);

}  // namespace altopt
