// Converting moments between 8 bits and fp32.
#include "cpu/codec.h"

#include "common/random.h"
#include "common/records.h"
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

template <bool Signed>
void encode_values(void* codes, float* absmax, const float* values, int64_t start, int64_t count, uint32_t bits) {
  Floats wide[kVectors] = {}, largest = broadcast(kSmallestAbsmax);
  memcpy(wide, values + start, count * sizeof(float));
  for (const Floats vector : wide) largest = larger_magnitude(vector, largest);
  uint8_t block[kBlockSize];
  encode_block<Signed>(block, wide, absmax[start / kBlockSize] = largest_lane(largest), bits);
  memcpy(static_cast<uint8_t*>(codes) + start, block, count);
}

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
    encode_values<true>(job.moments.m, job.moments.m_absmax, job.m, start, count, bits);
    encode_values<false>(job.moments.v, job.moments.v_absmax, job.v, start, count, bits);
  });
}

ALTOPT_OPERATION(decode_moments, ConvertRecord);
ALTOPT_OPERATION(encode_moments, ConvertRecord);

}  // namespace
}  // namespace altopt
