// Muon's momentum, 256 values at a time. altopt/kernels/nibbles.py explains the 4-bit codes.
#include "cpu/simd.h"

#include "common/records.h"
#include "cpu/codec.h"
#include "cpu/random_lanes.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int kNibbleBlock = 64;
constexpr int kTopNibble = 7;

template <int Count>
ALTOPT_INLINE float absmax_of(const Floats* values) {
  Floats largest = broadcast(kSmallestAbsmax);
  for (int vector = 0; vector < Count; ++vector) largest = larger_magnitude(values[vector], largest);
  return largest_lane(largest);
}

template <int Count>
ALTOPT_INLINE float norm_of(const Floats* values) {
  const float largest = absmax_of<Count>(values), inverse = 1 / largest;
  Floats sum{};
  for (int vector = 0; vector < Count; ++vector) sum += (values[vector] * inverse) * (values[vector] * inverse);
  return largest * sqrtf(sum_of_lanes(sum));
}

ALTOPT_INLINE void decode_nibbles(const uint8_t* codes, float absmax, Floats* values) {
  uint8_t levels[kNibbleBlock];  // Each in the high half of a byte, which carries its sign.
  for (int at = 0; at < kNibbleBlock / 2; ++at) {
    levels[2 * at] = uint8_t(codes[at] << 4);
    levels[2 * at + 1] = codes[at] & 0xF0;
  }
  ALTOPT_EACH(kNibbleBlock / kLanes, vector) {
    const Ints level = Ints(load_bytes<true>(levels + vector * kLanes)) >> 4;
    values[vector] = __builtin_convertvector(level, Floats) * (absmax * (1.0f / kTopNibble));
  }
}

ALTOPT_INLINE void encode_nibbles(uint8_t* codes, const Floats* values, float absmax, RandomLanes noise) {
  uint8_t levels[kNibbleBlock];
  for (int vector = 0; vector < kNibbleBlock / kLanes; vector += 4) {
    Ints four[4];
    ALTOPT_EACH(4, at) {
      const Floats value = values[vector + at];
      const Floats share = __builtin_convertvector(Ints(noise.next() & 0xFFFFu), Floats) * 0x1p-16f;
      Ints magnitude = __builtin_convertvector(absolute(value) * (kTopNibble / absmax) + share, Ints);
      magnitude = magnitude > kTopNibble ? Ints{} + kTopNibble : magnitude;
      four[at] = (value < 0.0f ? -magnitude : magnitude) & 15;
    }
    store_packed(levels + vector * kLanes, Bytes(packed_saturated<false>(four)));
  }
  for (int at = 0; at < kNibbleBlock / 2; ++at) codes[at] = uint8_t(levels[2 * at] | levels[2 * at + 1] << 4);
}

// The `count` values from `start`, at most `kBlockSize`. Says whether every entry was usable.
template <int Bits>
bool update_values(const MomentumRecord& job, int64_t start, int64_t count, uint32_t key) {
  constexpr int kBlock = Bits == 4 ? kNibbleBlock : kBlockSize, kBlockVectors = kBlock / kLanes;
  const size_t grad_size = element_size(job.grad_dtype), direction_size = element_size(job.direction_dtype);
  char* const momentum = static_cast<char*>(job.momentum) + start * Bits / 8;
  const PaddedBlock grads(static_cast<const char*>(job.grad) + start * grad_size, count, grad_size);
  PaddedBlock stored(momentum, Bits == 4 ? count / 2 : count, Bits == 32 ? sizeof(float) : 1);
  Floats grad[kVectors], direction[kVectors] = {};
  with_dtype(job.grad_dtype, [&](auto type) {
    const auto* from = reinterpret_cast<const decltype(type)*>(grads.bytes);
    for (int vector = 0; vector < kVectors; ++vector) grad[vector] = load(from + vector * kLanes);
  });

  const float gain = float(1 - job.beta), lookahead = job.nesterov ? gain : 0.0f;
  Ints all_usable = ~Ints{};
  for (int first = 0; first < count; first += kBlock) {
    const int64_t block = (start + first) / kBlock;
    const uint32_t element = uint32_t(job.seed.offset + start + first);
    uint8_t* const bytes = stored.bytes + first * Bits / 8;
    Floats m[kBlockVectors];
    if constexpr (Bits == 32) memcpy(m, bytes, sizeof m);
    if constexpr (Bits == 4) decode_nibbles(bytes, job.absmax[block], m);
    for (int vector = 0; vector < kBlockVectors; ++vector) {
      if constexpr (Bits == 8) m[vector] = decode<true>(bytes + vector * kLanes, job.absmax[block]);
      const Floats g = grad[first / kLanes + vector];
      const Ints usable = g * g <= kLargestFloat;
      m[vector] += gain * (usable ? g - m[vector] : Floats{});
      direction[first / kLanes + vector] = usable ? m[vector] + lookahead * (g - m[vector]) : Floats{};
      all_usable &= usable;
    }
    job.norms[block] = norm_of<kBlockVectors>(direction + first / kLanes);
    if constexpr (Bits == 32) {
      memcpy(bytes, m, sizeof m);
    } else {
      const float absmax = job.absmax[block] = absmax_of<kBlockVectors>(m);
      if constexpr (Bits == 8) encode_block<true>(bytes, m, absmax, block_bits(key, element));
      if constexpr (Bits == 4) encode_nibbles(bytes, m, absmax, RandomLanes(key, lane_indices() + element, kLanes));
    }
  }

  stored.write_back(momentum);
  with_dtype(job.direction_dtype, [&](auto type) {
    decltype(type) rounded[kBlockSize];
    for (int vector = 0; vector < kVectors; ++vector) store(rounded + vector * kLanes, direction[vector]);
    memcpy(static_cast<char*>(job.direction) + start * direction_size, rounded, count * direction_size);
  });
  return all_lanes(all_usable);
}

void momentum_update(const Call<MomentumRecord>& call) {
  for_each_range(call, [](const MomentumRecord& job, Range range) {
    const auto update = job.bits == 4 ? update_values<4> : job.bits == 8 ? update_values<8> : update_values<32>;
    const uint32_t key = stream_key(job.seed.position, job.seed.step, kMomentRounding);
    bool usable = true;
    for (int64_t start = range.begin; start < range.end(); start += kBlockSize) {
      usable &= update(job, start, std::min<int64_t>(kBlockSize, range.end() - start), key);
    }
    if (!usable) __atomic_store_n(job.skipped, 1, __ATOMIC_RELAXED);
  });
}

ALTOPT_OPERATION(momentum_update, MomentumRecord);

}  // namespace
}  // namespace altopt
