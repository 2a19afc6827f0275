// The Adam update, a block of 256 values at a time.
#include "cpu/simd.h"

#include "common/operation.h"
#include "common/records.h"
#include "cpu/codec.h"
#include "cpu/parallel.h"
#include "cpu/random_lanes.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int kVectors = kBlockSize / kLanes;
constexpr int64_t kTaskSize = 128 * kBlockSize;
constexpr int kPrefetchDistance = 2 * kBlockSize;

// One block's moments in fp32, on their way from 8 bits and back.
struct WideMoments {
  Floats m[kVectors], v[kVectors];
  Words noise[kVectors];
};

ALTOPT_INLINE void decode_block(const AdamRecord& job, int64_t start, WideMoments& wide) {
  const uint8_t *m = static_cast<const uint8_t*>(job.m) + start, *v = static_cast<const uint8_t*>(job.v) + start;
  const float m_absmax = job.m_absmax[start / kBlockSize], v_absmax = job.v_absmax[start / kBlockSize];
#pragma GCC unroll 1
  for (int vector = 0; vector < kVectors; vector += 4) {
    Floats unit_m[4], unit_v[4];
    ALTOPT_EACH(4, at) {
      unit_m[at] = decode<true>(m + (vector + at) * kLanes);
      unit_v[at] = decode<false>(v + (vector + at) * kLanes);
    }
    ALTOPT_EACH(4, at) {
      wide.m[vector + at] = unit_m[at] * m_absmax;
      wide.v[vector + at] = unit_v[at] * v_absmax;
    }
  }
}

template <bool Signed, class Stream>
ALTOPT_INLINE void encode_block(uint8_t* codes, const Floats* values, float scale, const Words* noise,
                                const Stream* stream) {
#pragma GCC unroll 1
  for (int vector = 0; vector < kVectors; vector += 4) {
    // Encoding touches no new memory, so fetch what later blocks need meanwhile.
    prefetch<1>(codes, vector * kLanes + kPrefetchDistance);
    for (size_t at = 0; at < 4 * kLanes; at += kCacheLine / sizeof(Stream)) {
      prefetch<1>(stream, vector * kLanes + at + kPrefetchDistance);
    }
    encode<Signed>(codes + vector * kLanes, values + vector, scale, noise + vector);
  }
}

// Steps whole blocks, and says whether every entry was usable.
template <class Grad, class Target, bool MovesWeight, bool EightBit>
bool update_blocks(const AdamRecord& record, Range range) {
  const AdamRecord job = record;  // Else each store of a byte might have changed it.
  const AdamRule rule = job.rule();
  const float grad_scale = job.grad_scale ? *job.grad_scale : 1.0f, lr = job.move.lr, keep = job.move.keep;
  const Words elements = lane_indices() + uint32_t(job.origin.offset + range.begin);
  RandomLanes weight_noise(stream_key(job.origin.position, job.origin.step, kWeightRounding), elements, kLanes);
  RandomLanes moment_noise(stream_key(job.origin.position, job.origin.step, kMomentRounding), elements, kLanes);
  Ints usable = Ints{} - 1;
  WideMoments both[2];
  if (EightBit && range.size) decode_block(job, range.begin, both[0]);

  for (int64_t start = range.begin, turn = 0; start < range.end(); start += kBlockSize, turn ^= 1) {
    WideMoments& wide = both[turn];
    const Grad* grad = static_cast<const Grad*>(job.grad) + start;
    Target* target = static_cast<Target*>(job.target) + start;
    float* stored_m = EightBit ? reinterpret_cast<float*>(wide.m) : static_cast<float*>(job.m) + start;
    float* stored_v = EightBit ? reinterpret_cast<float*>(wide.v) : static_cast<float*>(job.v) + start;
    Floats largest_m = broadcast(kSmallestNormal), largest_v = largest_m;  // The floor keeps the reciprocal finite.

    for (int vector = 0, at = 0; vector < kVectors; ++vector, at += kLanes) {
      Floats m = load(stored_m + at), v = load(stored_v + at);
      const Floats direction = adam_direction(load(grad + at) * grad_scale, m, v, rule, usable);
      store(stored_m + at, m);
      store(stored_v + at, v);
      if constexpr (MovesWeight) {
        const Floats moved = moved_weight(load(target + at), direction, lr, keep);
        store_weight(target + at, moved, job.move.stochastic, weight_noise.next());
      } else {
        store(target + at, direction);
      }
      if constexpr (EightBit) {
        largest_m = larger_magnitude(m, largest_m);
        largest_v = larger(v, largest_v);
        wide.noise[vector] = moment_noise.next();  // Here it is free: this loop waits for the divider.
      }
    }

    if constexpr (EightBit) {
      const float m_scale = kCodecFactor / (job.m_absmax[start / kBlockSize] = largest_lane(largest_m));
      const float v_scale = kCodecFactor / (job.v_absmax[start / kBlockSize] = largest_lane(largest_v));
      // The next block is decoded while those scales are still being worked out.
      if (start + kBlockSize < range.end()) decode_block(job, start + kBlockSize, both[turn ^ 1]);
      encode_block<true>(static_cast<uint8_t*>(job.m) + start, wide.m, m_scale, wide.noise, grad);
      encode_block<false>(static_cast<uint8_t*>(job.v) + start, wide.v, v_scale, wide.noise, target);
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
