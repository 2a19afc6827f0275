// Narrow weights to codes and back, a block at a time.
#include "cpu/bytes.h"

#include "common/narrow.h"
#include "cpu/tasks.h"

namespace altopt {
namespace {

constexpr int kVectors = kWeightsInBlock / kLanes;
constexpr Levels kLevels = nf4_levels();

// The levels of a vector's 4-bit codes.
ALTOPT_INLINE Floats levels_at(const uint8_t* packed) {
#if defined(__AVX512F__)
  const Words words = lane_indices() < 8 ? Words{} + load_raw<uint32_t>(packed) : load_raw<uint32_t>(packed + 4);
  const Words codes = words >> ((lane_indices() & 7) ^ 1) * 4;
  return _mm512_maskz_permutexvar_ps(0xFFFF, __m512i(codes), load(kLevels.at));
#elif defined(__AVX2__)
  const Words codes = (Words{} + load_raw<uint32_t>(packed)) >> (lane_indices() ^ 1) * 4;
  const Floats low = _mm256_permutevar8x32_ps(load(kLevels.at), __m256i(codes));
  return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(kLevels.at + 8), __m256i(codes)), __m256(codes << 28));
#else
  const float* at = kLevels.at;
  return Floats{at[packed[0] >> 4], at[packed[0] & 15], at[packed[1] >> 4], at[packed[1] & 15]};
#endif
}

template <int Bits, class Element>
ALTOPT_INLINE void decode_block(const uint8_t* packed, float unit, Element* values) {
  ALTOPT_EACH(kVectors, at) {
    const uint8_t* own = packed + at * kLanes * Bits / 8;
    const Floats shares = Bits == 4 ? levels_at(own) : __builtin_convertvector(Ints(load_bytes<true>(own)), Floats);
    store(values + at * kLanes, shares * unit);
  }
}

template <int Bits, class Element>
ALTOPT_INLINE void encode_block(const Element* values, uint8_t* packed, Element* scale) {
  Floats largest{};
  ALTOPT_EACH(kVectors, at) largest = larger_magnitude(load(values + at * kLanes), largest);
  store(scale, largest_lane(largest));
  const float inverse = inverse_of_scale(largest_lane(largest));
  uint32_t codes[kWeightsInBlock];
  for (int at = 0; at < kWeightsInBlock; at += kLanes) {
    store_raw(codes + at, code_of<Bits, Words>(load(values + at) * inverse));
  }
  for (int at = 0; at < kWeightsInBlock * Bits / 8; ++at) {
    packed[at] = uint8_t(Bits == 8 ? codes[at] : codes[2 * at] << 4 | codes[2 * at + 1]);
  }
}

template <bool Encodes, int Bits, class Element>
void convert_rows(const CodesRecord job, Range rows) {
  const float unit = unit_of(job);
  const auto convert = [&](Element* values, int64_t block) {
    uint8_t* packed = job.packed + block * (kWeightsInBlock * Bits / 8);
    if constexpr (Encodes) {
      encode_block<Bits>(values, packed, static_cast<Element*>(job.scales) + block);
    } else {
      decode_block<Bits>(packed, unit_of_block(job, unit, block), values);
    }
  };
  int64_t block = rows.begin * ceil_div(job.width, kWeightsInBlock);
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    Element* values = static_cast<Element*>(job.values) + row * job.width;
    int64_t rest = job.width;
    for (; rest >= kWeightsInBlock; rest -= kWeightsInBlock, values += kWeightsInBlock) convert(values, block++);
    if (rest) {
      Element padded[kWeightsInBlock] = {};
      if (Encodes) std::copy_n(values, rest, padded);
      convert(padded, block++);
      if (!Encodes) std::copy_n(padded, rest, values);
    }
  }
}

template <bool Encodes>
void convert(const Call<CodesRecord>& call) {
  std::for_each_n(call.records, call.count, [&](const CodesRecord& job) {
    const Pieces pieces(job.height, ceil_div(int64_t{1} << 16, job.width), 1);
    parallel_for(pieces.count(), useful_threads(call.threads, job.height * job.width), [&](int64_t piece) {
      with_dtype(job.dtype, [&](auto element) {
        using Element = decltype(element);
        (job.bits == 4 ? convert_rows<Encodes, 4, Element> : convert_rows<Encodes, 8, Element>)(job, pieces[piece]);
      });
    });
  });
}

void encode_weights(const Call<CodesRecord>& call) { convert<true>(call); }
void decode_weights(const Call<CodesRecord>& call) { convert<false>(call); }

ALTOPT_OPERATION(encode_weights, CodesRecord);
ALTOPT_OPERATION(decode_weights, CodesRecord);

}  // namespace
}  // namespace altopt
