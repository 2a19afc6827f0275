// Counter-based random bits; altopt/kernels/random.py is the oracle.
// `Word` is uint32_t, or a vector of them.
#pragma once

#include "common/portability.h"

namespace altopt {

enum Purpose : uint32_t { kWeightRounding = 0, kMomentRounding = 1 };

constexpr uint32_t kGolden = 0x9E3779B1u;

template <class Word>
ALTOPT_INLINE Word mix_bits(Word x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

ALTOPT_INLINE uint32_t stream_key(int64_t position, int64_t step, Purpose purpose) {
  return mix_bits(mix_bits((uint32_t(position) * 4u + purpose + 1u) * kGolden) + uint32_t(step));
}

// `element` is the row-major index in the whole tensor, modulo 2^32.
template <class Word>
ALTOPT_INLINE Word random_bits(uint32_t key, Word element) {
  return mix_bits(element * kGolden + key);
}

// For the block of 256 that begins with `element`.
ALTOPT_INLINE uint32_t block_bits(uint32_t key, uint32_t element) { return random_bits(key, element >> 8); }

}  // namespace altopt
