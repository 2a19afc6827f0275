// Converting moments between 8 bits and fp32.
#include "cpu/codec.h"

#include "common/random.h"
#include "common/records.h"
#include "common/resting.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

template <bool Signed>
void decode_block(const void* codes, const float* absmax, float* values, int64_t start, int64_t count) {
  const PaddedBlock padded(static_cast<const uint8_t*>(codes) + start, count, 1);
  Floats wide[kVectors];
  for (int vector = 0; vector < kVectors; ++vector) {
    wide[vector] = decode<Signed>(padded.bytes + vector * kLanes, absmax[start / kBlockSize]);
  }
  memcpy(values + start, wide, count * sizeof(float));
}

// One block of a moment on its way back into its codes.
template <bool Signed>
class Encoder {
 public:
  Encoder(void* codes, float* absmax, const float* values, int64_t start, int64_t count)
      : codes_(static_cast<uint8_t*>(codes) + start),
        absmax_(absmax[start / kBlockSize]),
        count_(count),
        old_(codes_, count, 1) {
    memcpy(values_, values + start, count * sizeof(float));
  }

  Floats value(int vector) const { return values_[vector]; }

  Ints is_unchanged(int vector) const {
    return values_[vector] == decode<Signed>(old_.bytes + vector * kLanes, absmax_);
  }

  // `rests` is null if no element does.
  void store(const Ints* rests, uint32_t bits) {
    const float old = absmax_;
    Floats largest = broadcast(kSmallestAbsmax);
    for (int vector = 0; vector < kVectors; ++vector) {
      const Floats x = values_[vector];
      largest = larger_magnitude(rests ? (rests[vector] & (absolute(x) > old) ? broadcast(old) : x) : x, largest);
    }
    absmax_ = rests ? scale_in_octaves(old, largest_lane(largest)) : largest_lane(largest);
    uint8_t block[kBlockSize];
    encode_block<Signed>(block, values_, absmax_, bits);
    if (rests) {
      const Carry<Signed> carried(old, absmax_);
      int32_t mask[kBlockSize];
      memcpy(mask, rests, sizeof mask);
      for (int at = 0; at < kBlockSize; ++at) {  // Without a branch, the compiler makes vectors of this.
        block[at] = (carried(old_.bytes[at]) & mask[at]) | (block[at] & ~mask[at]);
      }
    }
    memcpy(codes_, block, count_);
  }

 private:
  uint8_t* codes_;
  float& absmax_;
  int64_t count_;
  PaddedBlock old_;
  Floats values_[kVectors] = {};
};

template <class Body>
void for_each_block(const Call<ConvertRecord>& call, const Body& body) {
  for_each_range(call, [&](const ConvertRecord& job, Range range) {
    for (int64_t start = range.begin; start < range.end(); start += kBlockSize) {
      body(job, start, std::min<int64_t>(kBlockSize, range.end() - start));
    }
  });
}

void decode_moments(const Call<ConvertRecord>& call) {
  for_each_block(call, [](const ConvertRecord& job, int64_t start, int64_t count) {
    decode_block<true>(job.moments.m, job.moments.m_absmax, job.m, start, count);
    decode_block<false>(job.moments.v, job.moments.v_absmax, job.v, start, count);
  });
}

void encode_moments(const Call<ConvertRecord>& call) {
  for_each_block(call, [](const ConvertRecord& job, int64_t start, int64_t count) {
    const uint32_t key = stream_key(job.seed.position, job.seed.step, kMomentRounding);
    const uint32_t bits = block_bits(key, job.seed.offset + start);
    Encoder<true> m(job.moments.m, job.moments.m_absmax, job.m, start, count);
    Encoder<false> v(job.moments.v, job.moments.v_absmax, job.v, start, count);
    Ints rests[kVectors], all_move = ~Ints{};
    for (int vector = 0; vector < kVectors; ++vector) {
      rests[vector] = m.is_unchanged(vector) & v.is_unchanged(vector) & (v.value(vector) > 0.0f);
      all_move &= ~rests[vector];
    }
    const Ints* resting = all_lanes(all_move) ? nullptr : rests;
    m.store(resting, bits);
    v.store(resting, bits);
  });
}

ALTOPT_OPERATION(decode_moments, ConvertRecord);
ALTOPT_OPERATION(encode_moments, ConvertRecord);

}  // namespace
}  // namespace altopt
