// The compiler's vector types, and a few functions on them.
#include <stdint.h>
#include <string.h>
#if defined(__AVX512F__)
#include <immintrin.h>
#define N 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define N 8
#else
#define N 4
#endif

typedef float F __attribute__((vector_size(4 * N)));
typedef int32_t I __attribute__((vector_size(4 * N)));
typedef uint32_t U __attribute__((vector_size(4 * N)));

#define EACH(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)
#define EVERY(i, n) _Pragma("GCC unroll 24") for (int i = 0; i < (n); i++)
#define LANES for (int lane = 0; lane < N; lane++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

static inline int count(I mask) {
#if N == 16
  return __builtin_popcount(_mm512_movepi32_mask((__m512i)mask));
#elif N == 8
  return __builtin_popcount(_mm256_movemask_ps((__m256)mask));
#else
  return -(mask[0] + mask[1] + mask[2] + mask[3]);
#endif
}

static inline F root(F x) {
#if N == 16
  return _mm512_sqrt_ps(x);
#elif N == 8
  return _mm256_sqrt_ps(x);
#else
  LANES x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// For arguments from -87 to 88.
static inline F exponential(F x) {
  F shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  F r = x - n * 0.693359375f + n * 2.12194440e-4f;
  F p = (((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  return (F)((I)(p * r * r + r + 1) + ((I)shifted << 23));
}
