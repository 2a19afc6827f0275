// The Adam update, a block of 256 values at a time.
#include "cpu/simd.h"

#include "common/operation.h"
#include "common/records.h"
#include "cpu/codec.h"
#include "cpu/random_lanes.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int kPrefetchDistance = 3 * kBlockSize;

// Takes a job's vectors in order, from the gradient to the target.
template <class Grad, class Target, bool MovesWeight>
class Stepper {
 public:
  ALTOPT_INLINE Stepper(const AdamRecord& job, int64_t first)
      : gains_(job.adam.gains()),
        lr_(job.move.lr),
        keep_(job.move.keep),
        stochastic_(job.move.stochastic),
        grad_(static_cast<const Grad*>(job.grad)),
        target_(static_cast<Target*>(job.target)),
        noise_(stream_key(job.seed.position, job.seed.step, kWeightRounding),
               lane_indices() + uint32_t(job.seed.offset + first), kLanes),
        fetched_(first + kPrefetchDistance) {}

  ALTOPT_INLINE void step(int64_t at, Floats& m, Floats& v) {
    const Floats direction = adam_direction(load(grad_ + at), m, v, gains_, usable_);
    if constexpr (MovesWeight) {
      store_weight(target_ + at, moved_weight(load(target_ + at), direction, lr_, keep_), stochastic_, noise_.next());
    } else {
      store(target_ + at, direction);
    }
  }

  // Sends for what a later vector will need. Memory is kept busiest if a block's calls are spread over all its work.
  ALTOPT_INLINE void fetch_next() {
    prefetch<1>(grad_, fetched_);
    prefetch<1>(target_, fetched_);
    fetched_ += kLanes;
  }

  ALTOPT_INLINE bool all_usable() const { return all_lanes(usable_); }

 private:
  const Gains gains_;
  const float lr_, keep_;
  const bool stochastic_;
  const Grad* const grad_;
  Target* const target_;
  RandomLanes noise_;
  int64_t fetched_;
  Ints usable_ = ~Ints{};
};

// One block's moments in fp32, on their way back to 8 bits.
struct WideMoments {
  Floats m[kVectors], v[kVectors];
};

// Leaves the block's new absolute maxima in the job, and its new moments in `wide`.
template <class Stepper>
ALTOPT_INLINE void decode_and_step(const AdamRecord& job, int64_t start, Stepper& stepper, WideMoments& wide) {
  const uint8_t *ms = static_cast<const uint8_t*>(job.m), *vs = static_cast<const uint8_t*>(job.v);
  const float m_absmax = job.m_absmax[start / kBlockSize], v_absmax = job.v_absmax[start / kBlockSize];
  Floats largest_m = broadcast(kSmallestAbsmax), largest_v = largest_m;
#pragma GCC unroll 1
  for (int vector = 0; vector < kVectors; vector += 4) {
    const int64_t first = start + vector * kLanes;
    Floats m[4], v[4];
    ALTOPT_EACH(4, at) v[at] = decode<false>(vs + first + at * kLanes, v_absmax);
    ALTOPT_EACH(4, at) m[at] = decode<true>(ms + first + at * kLanes, m_absmax);
    ALTOPT_EACH(4, at) {
      stepper.step(first + at * kLanes, m[at], v[at]);
      if (at % 2) stepper.fetch_next();
      largest_m = larger_magnitude(wide.m[vector + at] = m[at], largest_m);
      largest_v = larger(wide.v[vector + at] = v[at], largest_v);
    }
    prefetch<1>(ms, first + kPrefetchDistance);
    prefetch<1>(vs, first + kPrefetchDistance);
  }
  job.m_absmax[start / kBlockSize] = largest_lane(largest_m);
  job.v_absmax[start / kBlockSize] = largest_lane(largest_v);
}

template <class Stepper>
ALTOPT_INLINE void encode(const AdamRecord& job, int64_t start, uint32_t key, const WideMoments& wide,
                          Stepper& stepper) {
  const auto fetch = [&] { stepper.fetch_next(); };
  const uint32_t bits = block_bits(key, job.seed.offset + start);
  encode_block<true>(static_cast<uint8_t*>(job.m) + start, wide.m, job.m_absmax[start / kBlockSize], bits, fetch);
  encode_block<false>(static_cast<uint8_t*>(job.v) + start, wide.v, job.v_absmax[start / kBlockSize], bits, fetch);
}

// Steps whole blocks, and says whether every entry was usable.
template <class Grad, class Target, bool MovesWeight, bool EightBit>
bool update_blocks(const AdamRecord& record, Range range) {
  const AdamRecord job = record;  // Else each store of a byte might have changed it.
  Stepper<Grad, Target, MovesWeight> stepper(job, range.begin);
  if constexpr (EightBit) {
    const uint32_t key = stream_key(job.seed.position, job.seed.step, kMomentRounding);
    WideMoments both[2];
    // Encoding runs a block behind, so that it need not wait for its scales.
    for (int64_t start = range.begin, turn = 0; start <= range.end(); start += kBlockSize, turn ^= 1) {
      if (start < range.end()) decode_and_step(job, start, stepper, both[turn]);
      if (start > range.begin) encode(job, start - kBlockSize, key, both[turn ^ 1], stepper);
    }
  } else {
    float *const ms = static_cast<float*>(job.m), *const vs = static_cast<float*>(job.v);
    for (int64_t at = range.begin; at < range.end(); at += kLanes) {
      Floats m = load(ms + at), v = load(vs + at);
      stepper.step(at, m, v);
      store(ms + at, m);
      store(vs + at, v);
    }
  }
  return stepper.all_usable();
}

using BlockUpdate = bool (*)(const AdamRecord&, Range);

// The gradient is fp32 or of the target's dtype.
template <bool EightBit>
BlockUpdate block_update(const AdamRecord& job) {
  BlockUpdate update = update_blocks<float, float, false, EightBit>;
  if (job.moves_weight) {
    with_dtype(job.target_dtype, [&](auto target) {
      using Target = decltype(target);
      update = job.grad_dtype == kFloat32 ? update_blocks<float, Target, true, EightBit>
                                          : update_blocks<Target, Target, true, EightBit>;
    });
  }
  return update;
}

// The job from `start` on, which is the first element of a block.
AdamRecord job_from(AdamRecord job, int64_t start) {
  const size_t moment_size = job.m_absmax ? 1 : sizeof(float);
  job.grad = static_cast<const char*>(job.grad) + start * element_size(job.grad_dtype);
  job.target = static_cast<char*>(job.target) + start * element_size(job.target_dtype);
  job.m = static_cast<char*>(job.m) + start * moment_size;
  job.v = static_cast<char*>(job.v) + start * moment_size;
  if (job.m_absmax) {
    job.m_absmax += start / kBlockSize;
    job.v_absmax += start / kBlockSize;
  }
  job.seed.offset += start;
  return job;
}

bool update_partial_block(const AdamRecord& job, int64_t count, BlockUpdate update) {
  const size_t moment_size = job.m_absmax ? 1 : sizeof(float);
  PaddedBlock grad(job.grad, count, element_size(job.grad_dtype));
  PaddedBlock target(job.target, count, element_size(job.target_dtype));
  PaddedBlock m(job.m, count, moment_size), v(job.v, count, moment_size);
  AdamRecord padded = job;
  padded.grad = grad.bytes;
  padded.target = target.bytes;
  padded.m = m.bytes;
  padded.v = v.bytes;
  const bool usable = update(padded, {0, kBlockSize});
  target.write_back(job.target);
  m.write_back(job.m);
  v.write_back(job.v);
  return usable;
}

void update_range(const AdamRecord& job, Range range) {
  const BlockUpdate update = job.m_absmax ? block_update<true>(job) : block_update<false>(job);
  const int64_t rest = range.size % kBlockSize;
  bool usable = update(job, {range.begin, range.size - rest});
  if (rest) usable &= update_partial_block(job_from(job, range.end() - rest), rest, update);
  if (!usable) __atomic_store_n(job.skipped, 1, __ATOMIC_RELAXED);
}

// The rare gradient that is scaled, or of a third dtype, goes through an fp32 copy: the others' loop is spared both.
void update_task(const AdamRecord& job, Range range) {
  if (!job.grad_scale && (job.grad_dtype == kFloat32 || job.grad_dtype == job.target_dtype)) {
    return update_range(job, range);
  }
  const float scale = job.grad_scale ? *job.grad_scale : 1.0f;
  float copy[16 * kBlockSize];
  for (int64_t start = range.begin; start < range.end(); start += std::size(copy)) {
    const int64_t size = std::min<int64_t>(std::size(copy), range.end() - start);
    with_dtype(job.grad_dtype, [&](auto type) {
      const auto* grad = static_cast<const decltype(type)*>(job.grad) + start;
      int64_t at = 0;
      for (; at + kLanes <= size; at += kLanes) store(copy + at, load(grad + at) * scale);
      for (; at < size; ++at) copy[at] = widen(grad[at]) * scale;
    });
    AdamRecord part = job_from(job, start);
    part.grad = copy;
    part.grad_dtype = kFloat32;
    update_range(part, {0, size});
  }
}

void adam_update(const Call<AdamRecord>& call) { for_each_range(call, update_task); }

ALTOPT_OPERATION(adam_update, AdamRecord);

}  // namespace
}  // namespace altopt
