// The LoRA step. One task takes one expert's pair from its Gram matrices to its update, so it stays in the cache.
#include <vector>

#include "common/operation.h"
#include "cpu/lora_inverse.h"
#include "cpu/lora_products.h"
#include "cpu/parallel.h"

namespace altopt {
namespace {

// Up to this bound on the condition number, fp32 products are right to about 1e-6, at twice the speed of fp64.
constexpr double kLargestFp32Condition = 128;

// Memory that a thread keeps from one task to the next, aligned to cache lines.
template <class Element>
class Buffer {
 public:
  Element* reserve(int64_t count) {
    if (int64_t(elements_.size()) < count + kSlack) elements_.resize(count + kSlack);
    return reinterpret_cast<Element*>((reinterpret_cast<uintptr_t>(elements_.data()) + 63) & ~uintptr_t{63});
  }

 private:
  std::vector<Element> elements_;
};

template <class Real>
struct Algebra {
  Buffer<Real> tiles, gram, inverses[2];

  Real* tile(int64_t rank) { return tiles.reserve(kTileSize + 32 * rank + kSlack); }
};

struct Workspace {
  Buffer<float> widened, solved;
  Algebra<float> fp32;
  Algebra<double> fp64;
};

// In the precision that its condition calls for. With neither, the gradient is used as it is.
struct Preconditioner {
  const float* fp32 = nullptr;
  const double* fp64 = nullptr;
};

// A span as contiguous fp32: the tensor's own memory if it is that already.
const float* as_floats(const void* tensor, int64_t dtype, ExpertSpan span, Buffer<float>& buffer) {
  if (dtype == kFloat32 && span.spacing == 1) return static_cast<const float*>(tensor) + span.start;
  float* out = buffer.reserve(span.size);
  with_dtype(dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(tensor);
    int64_t index = 0;
    for (; span.spacing == 1 && index + kLanes <= span.size; index += kLanes) {
      store(out + index, load(from + span.start + index));
    }
    for (; index < span.size; ++index) out[index] = widen(from[span.at(index)]);
  });
  return out;
}

bool has_gradient(const FactorRecord& factor, ExpertSpan span, Workspace& work) {
  constexpr int64_t kPiece = 256;  // A used expert almost always shows in its first piece.
  for (int64_t first = 0; factor.grad && first < span.size; first += kPiece) {
    const ExpertSpan piece{span.at(first), span.spacing, std::min(kPiece, span.size - first)};
    const float* grad = as_floats(factor.grad, factor.grad_dtype, piece, work.widened);
    int nonzero = 0;
    for (int64_t index = 0; index < piece.size; ++index) nonzero |= grad[index] != 0;
    if (nonzero) return true;
  }
  return false;
}

// Returns whether every entry of `grad` was usable.
template <class Weight, bool Adam>
bool update(const FactorRecord& factor, ExpertSpan span, int64_t expert, const float* grad, Prefetcher& ahead) {
  const Gains gains = factor.gains_of(expert);
  const uint32_t key = stream_key(factor.seed.position, factor.step_of(expert), kWeightRounding);
  const Words elements = uint32_t(factor.seed.offset + span.start) + lane_indices() * uint32_t(span.spacing);
  const float lr = factor.move.lr, keep = factor.move.keep;
  const bool stochastic = factor.move.stochastic;
  Weight* const weights = static_cast<Weight*>(factor.weight);
  float *const ms = factor.m, *const vs = factor.v;
  Ints usable = ~Ints{};

  const auto update_vector = [&](int64_t index, Floats gradient, Weight* weight, float* m_at, float* v_at) {
    Floats direction;
    if constexpr (Adam) {
      Floats m = load(m_at), v = load(v_at);
      direction = adam_direction(gradient, m, v, gains, usable);
      store(m_at, m);
      store(v_at, v);
    } else {
      direction = sgd_direction(gradient, usable);
    }
    const Words noise = random_bits(key, elements + uint32_t(index * span.spacing));
    store_weight(weight, moved_weight(load(weight), direction, lr, keep), stochastic, noise);
  };

  int64_t index = 0;
  const int64_t whole = span.spacing == 1 ? span.size - span.size % kLanes : 0;
  while (index < whole) {
    const int64_t end = std::min(index + 64 * kLanes, whole);
    for (auto lines = ahead.take<16>((end - index) / kLanes); index < end; index += kLanes) {
      lines.fetch();
      const int64_t at = span.start + index;
      update_vector(index, load(grad + index), weights + at, Adam ? ms + at : nullptr, Adam ? vs + at : nullptr);
    }
  }
  for (; index < span.size; index += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, span.size - index);
    Weight weight[kLanes] = {};
    float gradient[kLanes] = {}, m[kLanes] = {}, v[kLanes] = {};
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t at = span.at(index + lane);
      gradient[lane] = grad[index + lane], weight[lane] = weights[at];
      if constexpr (Adam) m[lane] = ms[at], v[lane] = vs[at];
    }
    update_vector(index, load(gradient), weight, m, v);
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t at = span.at(index + lane);
      weights[at] = weight[lane];
      if constexpr (Adam) ms[at] = m[lane], vs[at] = v[lane];
    }
  }
  return all_lanes(usable);
}

template <class Real>
const float* solve(const PairRecord& pair, int side, const Real* inverse, const float* grad, Algebra<Real>& memory,
                   Buffer<float>& solved, Prefetcher& ahead) {
  const int64_t length = pair.factors[side].length;
  float* out = solved.reserve(ceil_div(pair.rank, kBlockRows) * kBlockRows * length + kSlack);
  const auto product = side == kSideA ? solve_wide<Real> : solve_tall<Real>;
  product(inverse, grad, pair.rank, length, memory.tile(pair.rank), out, ahead);
  return out;
}

void step_factor(const PairRecord& pair, int side, int64_t expert, ExpertSpan span, Preconditioner inverse,
                 Workspace& work, Prefetcher& ahead) {
  const FactorRecord& factor = pair.factors[side];
  if (!factor.grad) return;
  if (factor.steps) ++factor.steps[expert];
  const float* grad = as_floats(factor.grad, factor.grad_dtype, span, work.widened);
  if (inverse.fp32) grad = solve(pair, side, inverse.fp32, grad, work.fp32, work.solved, ahead);
  if (inverse.fp64) grad = solve(pair, side, inverse.fp64, grad, work.fp64, work.solved, ahead);
  with_dtype(factor.weight_dtype, [&](auto type) {
    const auto run = factor.m ? update<decltype(type), true> : update<decltype(type), false>;
    const bool usable = run(factor, span, expert, grad, ahead);
    if (!usable) __atomic_store_n(pair.skipped + side, 1, __ATOMIC_RELAXED);
  });
}

template <class Real>
const Real* gram_matrix(const PairRecord& pair, int side, const float* weight, Algebra<Real>& memory,
                        Prefetcher& ahead) {
  const int64_t rank = pair.rank, entries = padded(rank) * padded(rank), length = pair.factors[side].length;
  Real* gram = memory.gram.reserve(entries);
  std::fill_n(gram, entries, Real{});
  if (side == kSideA) {
    add_wide_gram(weight, rank, length, gram, ahead);
  } else {
    add_tall_gram(weight, rank, length, memory.tile(rank), gram, ahead);
  }
  return gram;
}

bool suits_fp32(const float* gram, const double* inverse, int64_t rank, double damping) {
  const double norm = row_norm(gram, rank) + damping;
  return norm > 1e-20 && norm < 1e20 && norm * row_norm(inverse, rank) <= kLargestFp32Condition;
}

// The inverse of the other factor's damped Gram matrix, if this side needs it.
Preconditioner preconditioner(const PairRecord& pair, int side, int64_t expert, Workspace& work, Prefetcher& ahead) {
  if (!pair.preconditioned || !pair.factors[side].grad) return {};
  const FactorRecord& other = pair.factors[1 - side];
  const int64_t rank = pair.rank, stride = padded(rank);
  const float* weight = as_floats(other.weight, other.weight_dtype, pair.span(1 - side, expert), work.widened);
  double* inverse = work.fp64.inverses[side].reserve(stride * stride);
  const float* rough = gram_matrix(pair, 1 - side, weight, work.fp32, ahead);
  if (invert(rough, rank, pair.damping, inverse) && suits_fp32(rough, inverse, rank, pair.damping)) {
    float* narrowed = work.fp32.inverses[side].reserve(stride * stride);
    std::copy_n(inverse, stride * stride, narrowed);
    return {narrowed, nullptr};
  }
  const double* gram = gram_matrix(pair, 1 - side, weight, work.fp64, ahead);
  if (!invert(gram, rank, pair.damping, inverse)) {
    double largest = 0;
    for (int64_t row = 0; row < rank; ++row) largest = std::max(largest, gram[row * stride + row]);
    invert(gram, rank, raised_damping(pair.damping, largest), inverse);
  }
  return {nullptr, inverse};
}

struct Task {
  const PairRecord* pair;
  int64_t expert;
};

// Queues memory only half a task ahead of its use, since two whole pairs may not fit the cache. At a low rank they do,
// and there is too little arithmetic to keep ahead of, so the lead is a whole task. `next` may be null.
Prefetcher prefetcher_for(const Task& own, const Task* next) {
  Prefetcher ahead(own.pair->rank);
  const auto add = [&](const Task& task, int side, const void* tensor, int64_t dtype) {
    const ExpertSpan span = task.pair->span(side, task.expert);
    const int64_t width = element_size(dtype);
    if (!tensor || span.spacing != 1) return;
    ahead.add(static_cast<const char*>(tensor) + span.start * width, span.size * width);
  };
  const auto add_first_half = [&](const Task& task) {
    const auto& [a, b] = task.pair->factors;
    add(task, kSideB, b.weight, b.weight_dtype);
    add(task, kSideA, a.grad, a.grad_dtype);
    add(task, kSideA, a.weight, a.weight_dtype);
  };
  const auto add_second_half = [&](const Task& task) {
    const auto& [a, b] = task.pair->factors;
    add(task, kSideA, a.m, kFloat32);
    add(task, kSideA, a.v, kFloat32);
    add(task, kSideB, b.grad, b.grad_dtype);
    add(task, kSideB, b.m, kFloat32);
    add(task, kSideB, b.v, kFloat32);
  };
  const bool is_low_rank = own.pair->rank <= 4;
  if (!is_low_rank) add_second_half(own);
  if (next) add_first_half(*next);
  if (next && is_low_rank) add_second_half(*next);
  return ahead;
}

void step_expert(const PairRecord& pair, int64_t expert, Workspace& work, Prefetcher& ahead) {
  const ExpertSpan a = pair.span(kSideA, expert), b = pair.span(kSideB, expert);
  const bool idle = pair.experts > 1 && !has_gradient(pair.factors[kSideA], a, work) &&
                    !has_gradient(pair.factors[kSideB], b, work);
  if (idle) return;
  const Preconditioner for_a = preconditioner(pair, kSideA, expert, work, ahead);
  Preconditioner for_b = pair.simultaneous ? preconditioner(pair, kSideB, expert, work, ahead) : Preconditioner{};
  step_factor(pair, kSideA, expert, a, for_a, work, ahead);
  if (!pair.simultaneous) for_b = preconditioner(pair, kSideB, expert, work, ahead);
  step_factor(pair, kSideB, expert, b, for_b, work, ahead);
}

void step_pairs(const Call<PairRecord>& call) {
  std::vector<Task> tasks;
  for (const PairRecord* pair = call.records; pair < call.records + call.count; ++pair) {
    for (int64_t expert = 0; expert < pair->experts; ++expert) tasks.push_back({pair, expert});
  }
  // A thread takes a run of tasks, so that it can fetch each one while it works on the one before.
  const int64_t count = tasks.size(), run = std::max<int64_t>(count / (8 * call.threads), 1);
  parallel_for(ceil_div(count, run), call.threads, [&](int64_t index) {
    thread_local Workspace work;
    for (int64_t task = index * run, end = std::min(task + run, count); task < end; ++task) {
      Prefetcher ahead = prefetcher_for(tasks[task], task + 1 < end ? &tasks[task + 1] : nullptr);
      step_expert(*tasks[task].pair, tasks[task].expert, work, ahead);
    }
  });
}

ALTOPT_OPERATION(step_pairs, PairRecord);

}  // namespace
}  // namespace altopt
