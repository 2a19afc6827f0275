// The Adam update, a block of 256 values at a time.
#include "cpu/simd.h"

#include "common/operation.h"
#include "common/random.h"
#include "common/records.h"
#include "cpu/codec.h"
#include "cpu/parallel.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int kVectors = kBlockSize / kLanes;
constexpr int64_t kTaskSize = 128 * kBlockSize;
constexpr int kPrefetchDistance = 2 * kBlockSize;

// Steps whole blocks, and says whether every entry was usable.
template <class Grad, class Target, bool MovesWeight, bool EightBit>
bool update_blocks(const AdamRecord& job, Range range) {
  using Moment = std::conditional_t<EightBit, uint8_t, float>;
  const AdamRule rule = job.rule();
  const float grad_scale = job.grad_scale ? *job.grad_scale : 1.0f, lr = job.move.lr, keep = job.move.keep;
  const bool stochastic = job.move.stochastic;
  const uint32_t weight_key = stream_key(job.origin.position, job.origin.step, kWeightRounding);
  const uint32_t moment_key = stream_key(job.origin.position, job.origin.step, kMomentRounding);
  Ints usable = Ints{} - 1;

  for (int64_t start = range.begin; start < range.end(); start += kBlockSize) {
    const Grad* grad = static_cast<const Grad*>(job.grad) + start;
    Target* target = static_cast<Target*>(job.target) + start;
    Moment *stored_m = static_cast<Moment*>(job.m) + start, *stored_v = static_cast<Moment*>(job.v) + start;
    const int64_t block = start / kBlockSize;
    const float m_absmax = EightBit ? job.m_absmax[block] : 0, v_absmax = EightBit ? job.v_absmax[block] : 0;
    const Words elements = lane_indices() + uint32_t(job.origin.offset + start);
    Floats new_m[kVectors], new_v[kVectors];
    Floats largest_m = broadcast(kSmallestNormal), largest_v = largest_m;  // The floor keeps the reciprocal finite.

    for (uint32_t vector = 0, at = 0; vector < kVectors; ++vector, at += kLanes) {
      Floats m, v;
      if constexpr (EightBit) {
        m = decode<true>(load_bytes(stored_m + at)) * m_absmax;
        v = decode<false>(load_bytes(stored_v + at)) * v_absmax;
      } else {
        m = load(stored_m + at);
        v = load(stored_v + at);
      }
      const Floats direction = adam_direction(load(grad + at) * grad_scale, m, v, rule, usable);
      if constexpr (MovesWeight) {
        const Floats moved = moved_weight(load(target + at), direction, lr, keep);
        store_weight(target + at, moved, stochastic, random_bits(weight_key, elements + at));
      } else {
        store(target + at, direction);
      }
      if constexpr (EightBit) {
        new_m[vector] = m;
        new_v[vector] = v;
        largest_m = larger(absolute(m), largest_m);
        largest_v = larger(v, largest_v);
      } else {
        store(stored_m + at, m);
        store(stored_v + at, v);
      }
    }

    if constexpr (EightBit) {
      const float m_scale = 1 / (job.m_absmax[block] = largest_lane(largest_m));
      const float v_scale = 1 / (job.v_absmax[block] = largest_lane(largest_v));
      for (uint32_t vector = 0, at = 0; vector < kVectors; ++vector, at += kLanes) {
        // Encoding touches no new memory, so fetch the next blocks meanwhile.
        prefetch(grad, at + kPrefetchDistance);
        prefetch(target, at + kPrefetchDistance);
        const Words noise = random_bits(moment_key, elements + at);
        encode_signed(stored_m + at, new_m[vector], m_scale, noise & 0xFFFFu);
        encode_unsigned(stored_v + at, new_v[vector], v_scale, noise >> 16);
      }
    }
  }
  return all_lanes(usable);
}

using BlockUpdate = bool (*)(const AdamRecord&, Range);

template <bool EightBit>
BlockUpdate block_update(const AdamRecord& job) {
  BlockUpdate update = update_blocks<float, float, false, EightBit>;
  if (job.moves_weight) {
    with_dtype(job.grad_dtype, [&](auto grad) {
      with_dtype(job.target_dtype,
                 [&](auto target) { update = update_blocks<decltype(grad), decltype(target), true, EightBit>; });
    });
  }
  return update;
}

// The end of a tensor, padded to a whole block.
class PaddedBlock {
 public:
  PaddedBlock(const void* tensor, Range range, size_t element_size, uint8_t padding = 0)
      : offset_(range.begin * element_size), size_(range.size * element_size) {
    memcpy(bytes, static_cast<const char*>(tensor) + offset_, size_);
    memset(bytes + size_, padding, kBlockSize * element_size - size_);
  }

  void write_back(void* tensor) const { memcpy(static_cast<char*>(tensor) + offset_, bytes, size_); }

  alignas(64) char bytes[kBlockSize * sizeof(float)];

 private:
  size_t offset_, size_;
};

bool update_partial_block(const AdamRecord& job, Range range, BlockUpdate update) {
  const bool eight_bit = job.m_absmax;
  const size_t moment_size = eight_bit ? 1 : sizeof(float);
  PaddedBlock grad(job.grad, range, element_size(job.grad_dtype));
  PaddedBlock target(job.target, range, element_size(job.target_dtype));
  PaddedBlock m(job.m, range, moment_size, eight_bit ? kSignedZero : 0), v(job.v, range, moment_size);
  AdamRecord padded = job;
  padded.grad = grad.bytes;
  padded.target = target.bytes;
  padded.m = m.bytes;
  padded.v = v.bytes;
  padded.origin.offset += range.begin;
  if (eight_bit) {
    padded.m_absmax += range.begin / kBlockSize;
    padded.v_absmax += range.begin / kBlockSize;
  }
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
  if (rest) usable &= update_partial_block(job, {range.end() - rest, rest}, update);
  if (!usable) __atomic_store_n(job.skipped, 1, __ATOMIC_RELAXED);
}

void adam_update(const Call<AdamRecord>& call) {
  std::vector<std::pair<const AdamRecord*, Range>> tasks;
  int64_t elements = 0;
  for (const AdamRecord* job = call.records; job < call.records + call.count; ++job) {
    const Pieces pieces(job->size, kTaskSize, kBlockSize);
    for (int64_t piece = 0; piece < pieces.count(); ++piece) tasks.emplace_back(job, pieces[piece]);
    elements += job->size;
  }
  parallel_for(tasks.size(), useful_threads(call.threads, elements),
               [&](int64_t index) { update_range(*tasks[index].first, tasks[index].second); });
}

ALTOPT_OPERATION(adam_update, AdamRecord);

}  // namespace
}  // namespace altopt
