// Lets the arithmetic in this folder compile for the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ALTOPT_INLINE __host__ __device__ __forceinline__
#else
#define ALTOPT_INLINE inline __attribute__((always_inline))
#endif

namespace altopt {

constexpr float kLargestFloat = 3.402823466e+38f;

template <class To, class From>
ALTOPT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ALTOPT_INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

ALTOPT_INLINE bool is_finite(float value) { return fabsf(value) <= kLargestFloat; }

}  // namespace altopt
