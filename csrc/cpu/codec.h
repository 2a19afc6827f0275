// Decoding and encoding 8-bit moments by vectors.
#pragma once

#include <array>

#include "cpu/bytes.h"

#include "common/codec.h"

namespace altopt {

constexpr int kVectors = kBlockSize / kLanes;

template <bool Signed>
ALTOPT_INLINE Floats decode(const uint8_t* codes, float absmax) {
  const Words code = load_bytes<Signed>(codes);
#if defined(__AVX2__)
  // The same values as `Codec::decode` in fewer instructions, since a fused multiply-add rounds only once.
  const float unit = absmax * (1 / Codec<Signed>::kTop);
  if constexpr (Signed) {  // Above the bits of 2, a level needs no carry, so one mask brings its sign too.
    const Words twice = (code << kDroppedBits & (kSignBit | 0x7Fu << kDroppedBits)) | 0x40000000u;
    return multiply_add(Floats(twice), broadcast(unit / 2), Floats((twice & kSignBit) ^ Words(broadcast(-unit))));
  } else {
    return multiply_add(Floats((code << kDroppedBits) + kOneBits), broadcast(unit), broadcast(-unit));
  }
#else
  return Codec<Signed>::template decode<Floats>(code, absmax);
#endif
}

template <bool Signed>
inline constexpr auto kNoisePattern = [] {
  std::array<uint32_t, kBlockSize> pattern{};
  for (int index = 0; index < kBlockSize; ++index) pattern[index] = Codec<Signed>::pattern(index);
  return pattern;
}();

// `meanwhile` is called once for every four vectors.
template <bool Signed, class Work = void (*)()>
ALTOPT_INLINE void encode_block(
    uint8_t* codes, const Floats* values, float absmax, uint32_t block_bits, Work meanwhile = [] {}) {
  const float scale = Codec<Signed>::kTop / absmax;
  const uint32_t key = Codec<Signed>::key(block_bits);
#pragma GCC unroll 1
  for (int vector = 0; vector < kVectors; vector += 4) {
    meanwhile();
    Words levels[4];
    ALTOPT_EACH(4, at) {
      const Words noise = load_raw<Words>(&kNoisePattern<Signed>[(vector + at) * kLanes]) ^ key;
      levels[at] = Codec<Signed>::level(Signed ? absolute(values[vector + at]) : values[vector + at], scale, noise);
    }
    const Bytes packed = Bytes(packed_saturated<false>(levels));
    const SignedBytes signs = packed_saturated<true>(values + vector);
    if constexpr (Signed) {
      store_packed(codes + vector * kLanes, packed | (Bytes(signs) & 0x80));
    } else {  // A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
      const Bytes least = Bytes(signs > 0) & 1;
      store_packed(codes + vector * kLanes, packed > least ? packed : least);
    }
  }
}

// The end of a tensor, padded with zeros to a whole block.
class PaddedBlock {
 public:
  PaddedBlock(const void* from, int64_t count, size_t element_size) : size_(count * element_size) {
    memcpy(bytes, from, size_);
    memset(bytes + size_, 0, kBlockSize * element_size - size_);
  }

  void write_back(void* to) const { memcpy(to, bytes, size_); }

  alignas(64) uint8_t bytes[kBlockSize * sizeof(float)];

 private:
  size_t size_;
};

}  // namespace altopt
