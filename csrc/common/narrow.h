// The codes of narrow weights. altopt/kernels/narrow/spec.py has their layout.
#pragma once

#include "common/storage.h"

namespace altopt {

struct CodesRecord {
  void* values;
  uint8_t* packed;
  void* scales;
  int64_t dtype, scales_dtype, bits, height, width;
  double gain;
};

constexpr int kWeightsInBlock = 64;

struct Levels {
  float at[16];
};

// A function, since a GPU's code cannot index an array of the host's.
ALTOPT_INLINE constexpr Levels nf4_levels() {
  return {{-1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f, -0.28444138169288635f,
           -0.18477343022823334f, -0.09105003625154495f, 0.0f, 0.07958029955625534f, 0.16093020141124725f,
           0.24611230194568634f, 0.33791524171829224f, 0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f,
           1.0f}};
}

// What turns a block's values into shares of its scale.
ALTOPT_INLINE float inverse_of_scale(float scale) { return scale < 1e-37f ? 0.0f : 1.0f / scale; }

// The nearest code of each share, in the low bits. `Real` and `Word` are float and uint32_t, or vectors of them.
template <int Bits, class Word, class Real>
ALTOPT_INLINE Word code_of(Real share) {
  if constexpr (Bits == 8) {
    // Beside 1.5·2²³ a float has no fraction, so its low bits hold the nearest integer.
    return bit_cast<Word>(127.0f * share + 12582912.0f) & 0xFFu;
  } else {
    constexpr Levels levels = nf4_levels();
    Word code{};
#ifdef __CUDACC__
#pragma unroll
#endif
    for (int level = 0; level < 15; ++level) {
      code = share > (levels.at[level] + levels.at[level + 1]) / 2 ? code + 1u : code;
    }
    return code;
  }
}

// What a level, or a count of 127ths, is multiplied by in this block.
ALTOPT_INLINE float unit_of_block(const CodesRecord& job, float unit, int64_t block) {
  with_dtype(job.scales_dtype, [&](auto scale) { unit *= widen(static_cast<decltype(scale)*>(job.scales)[block]); });
  return unit;
}

inline float unit_of(const CodesRecord& job) { return float(job.bits == 8 ? job.gain / 127 : job.gain); }

}  // namespace altopt
