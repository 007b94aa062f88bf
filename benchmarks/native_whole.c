// Three of the whole programs, with vector types and OpenMP.
#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "native.h"

typedef float Unaligned __attribute__((vector_size(4 * N), aligned(4)));
#define AT(pointer) (*(Unaligned *)(pointer))

static inline F choose(I mask, F yes, F no) { return (F)((mask & (I)yes) | (~mask & (I)no)); }

// Fluid. A step is one pass, which writes each population where it has streamed to. Lines have a
// margin, and planes are padded so that they do not compete for places in the cache.
enum { X = 512, Y = 256, LINE = Y + 32, PLANE = X * LINE + 16 * 7 };
static const int DX[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, DY[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
static const int OPPOSITE[9] = {0, 3, 4, 1, 2, 7, 8, 5, 6};

static void flow_line(const float *restrict from, float *restrict to, const int32_t *solid, int x) {
  float *targets[9];
  EVERY(q, 9) targets[q] = to + q * PLANE + (x + DX[q] + X) % X * LINE + 16;
  for (int y = 0; y < Y; y += N) {
    F f[9];
    EVERY(q, 9) f[q] = AT(from + q * PLANE + x * LINE + 16 + y);
    F east = f[1] + f[5] + f[8], west = f[3] + f[6] + f[7];
    F density = f[0] + f[2] + f[4] + east + west, inverse = 1 / density;
    F u = (east - west) * inverse, v = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) * inverse;
    F base = 1 - 1.5f * (u * u + v * v), along[9] = {u - u, u, v, -u, -v, u + v, v - u, -u - v, u - v};
    I blocked = (I)AT(solid + x * Y + y);
    EVERY(q, 9) {
      float weight = 1.6f * (q == 0 ? 4.f / 9 : q < 5 ? 1.f / 9 : 1.f / 36);
      F equilibrium = weight * density * (q ? base + along[q] * (3 + 4.5f * along[q]) : base);
      AT(targets[q] + y + DY[q]) = choose(blocked, f[OPPOSITE[q]], equilibrium - 0.6f * f[q]);
    }
  }
  EVERY(q, 9) {
    if (DY[q] > 0) targets[q][0] = targets[q][Y];
    if (DY[q] < 0) targets[q][Y - 1] = targets[q][-1];
  }
}

void fluid(const float *start, const uint8_t *flags, float *out, int steps) {
  static float sides[2][9 * PLANE] __attribute__((aligned(64)));
  static int32_t solid[X * Y];
#pragma omp parallel
  {
#pragma omp for
    for (int x = 0; x < X; x++) {
      for (int y = 0; y < Y; y++) solid[x * Y + y] = -flags[x * Y + y];
      EVERY(q, 9) memcpy(sides[0] + q * PLANE + x * LINE + 16, start + (q * X + x) * Y, 4 * Y);
    }
    for (int step = 0; step < steps; step++) {
#pragma omp for
      for (int x = 0; x < X; x++) flow_line(sides[step & 1], sides[~step & 1], solid, x);
    }
#pragma omp for
    for (int x = 0; x < X; x++)
      EVERY(q, 9) memcpy(out + (q * X + x) * Y, sides[steps & 1] + q * PLANE + x * LINE + 16, 4 * Y);
  }
}

// Liquid. The lanes take an atom's neighbours, and stop at the end of its list.
enum { ATOMS = 1000, ROOM = 1008, LISTED = 96 };
#define BOX 10.8f
typedef float Point __attribute__((vector_size(16)));

static inline F nearest(F gap) { return gap - BOX * ((gap * (1 / BOX) + 12582912.0f) - 12582912.0f); }

static inline uint32_t bits_of(I mask) {
#if N == 16
  return _mm512_movepi32_mask((__m512i)mask);
#elif N == 8
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

static int list_neighbours(float by_axis[3][ROOM], int i, int32_t *list) {
  int count = 0;
  for (int first = 0; first < ATOMS; first += 48) {
    uint64_t near = 0;
    EVERY(k, 48 / N) {
      F square = {0};
      EACH(axis, 3) {
        F gap = nearest(AT(by_axis[axis] + first + k * N) - by_axis[axis][i]);
        square += gap * gap;
      }
      near |= (uint64_t)bits_of((square < 2.8f * 2.8f) & (square > 0)) << k * N;
    }
    for (; near && count < LISTED; near &= near - 1) list[count++] = first + __builtin_ctzll(near);
  }
  while (count % N) list[count++] = i;
  return count;
}

static inline void look_up(const Point *x, const int32_t *list, F at[3]) {
#if N == 8
  __m256 rows[4];
  EACH(k, 4) rows[k] = _mm256_set_m128(x[list[k + 4]], x[list[k]]);
  __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
  __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
  at[0] = _mm256_shuffle_ps(a, b, 0x44);
  at[1] = _mm256_shuffle_ps(a, b, 0xee);
  at[2] = _mm256_shuffle_ps(c, d, 0x44);
#else
  EACH(axis, 3) LANES at[axis][lane] = x[list[lane]][axis];
#endif
}

static Point force_on(const Point *x, int i, const int32_t *list, int count) {
  F total[3] = {0}, gap[3];
  for (int k = 0; k < count; k += N) {
    F square = {0};
    look_up(x, list + k, gap);
    EACH(axis, 3) {
      gap[axis] = nearest(x[i][axis] - gap[axis]);
      square += gap[axis] * gap[axis];
    }
    F inverse = (F)((I)(1 / square) & (square > 0) & (square < 6.25f));
    F cube = inverse * inverse * inverse, size = cube * inverse * (48 * cube - 24);
    EACH(axis, 3) total[axis] += size * gap[axis];
  }
  Point force = {0};
  EACH(axis, 3) LANES force[axis] += total[axis][lane];
  return force;
}

void liquid(float *positions, float *velocities, int rebuilds) {
  static Point x[ATOMS], v[ATOMS], force[ATOMS];
  static float by_axis[3][ROOM];
  static int32_t lists[ATOMS][LISTED], counts[ATOMS];
  for (int i = 0; i < ROOM; i++) EACH(axis, 3) {
      by_axis[axis][i] = NAN;
      if (i < ATOMS) x[i][axis] = positions[3 * i + axis], v[i][axis] = velocities[3 * i + axis];
    }
#pragma omp parallel
  for (int round = 0; round < rebuilds; round++) {
#pragma omp for
    for (int i = 0; i < ATOMS; i++) EACH(axis, 3) by_axis[axis][i] = x[i][axis];
#pragma omp for
    for (int i = 0; i < ATOMS; i++) {
      counts[i] = list_neighbours(by_axis, i, lists[i]);
      force[i] = force_on(x, i, lists[i], counts[i]);
    }
    for (int step = 0; step < 20; step++) {
#pragma omp for
      for (int i = 0; i < ATOMS; i++) x[i] += 0.002f * v[i] + 2e-6f * force[i];
#pragma omp for
      for (int i = 0; i < ATOMS; i++) {
        Point new = force_on(x, i, lists[i], counts[i]);
        v[i] += 0.001f * (force[i] + new);
        force[i] = new;
      }
    }
  }
  for (int i = 0; i < ATOMS; i++)
    EACH(axis, 3) positions[3 * i + axis] = x[i][axis], velocities[3 * i + axis] = v[i][axis];
}

// Multigrid. Both sweeps are one pass, and so are the residual and its restriction.
enum { FINEST = 513, LEVELS = 9, LEAST_SHARED = 129 };
static float grids[LEVELS][3][FINEST * FINEST];

static inline void relax(float *restrict to, const float *above, const float *u, const float *below,
                         const float *f, int n) {
  to[0] = to[n - 1] = 0;
  for (int j = 1; j < n - 1; j++)
    to[j] = 0.2f * (u[j] + above[j] + below[j] + u[j - 1] + u[j + 1] + f[j]);
}

static void smooth(float *to, const float *u, const float *f, int n) {
#pragma omp parallel if (n >= LEAST_SHARED)
  {
    int me = omp_get_thread_num(), all = omp_get_num_threads();
    int first = 1 + (n - 2) * me / all, end = 1 + (n - 2) * (me + 1) / all;
    float ring[3][FINEST];
    for (int i = first - 1; i <= end; i++) {
      if (i == 0 || i == n - 1) memset(ring[i % 3], 0, 4 * n);
      else relax(ring[i % 3], u + (i - 1) * n, u + i * n, u + (i + 1) * n, f + i * n, n);
      if (i > first)
        relax(to + (i - 1) * n, ring[(i + 1) % 3], ring[(i + 2) % 3], ring[i % 3], f + (i - 1) * n, n);
    }
  }
}

static inline void residual(float *restrict to, const float *u, const float *f, int n) {
  for (int j = 1; j < n - 1; j++) to[j] = f[j] + u[j - n] + u[j + n] + u[j - 1] + u[j + 1] - 4 * u[j];
}

static void restrict_residual(float *coarse, const float *u, const float *f, int n) {
  int m = n / 2 + 1;
#pragma omp parallel if (n >= LEAST_SHARED)
  {
    int me = omp_get_thread_num(), all = omp_get_num_threads();
    int first = 1 + (m - 2) * me / all, end = 1 + (m - 2) * (me + 1) / all;
    float odd[2][FINEST], sum[FINEST];
    residual(odd[first & 1], u + (2 * first - 1) * n, f + (2 * first - 1) * n, n);
    for (int i = first; i < end; i++) {
      residual(sum, u + 2 * i * n, f + 2 * i * n, n);
      residual(odd[~i & 1], u + (2 * i + 1) * n, f + (2 * i + 1) * n, n);
      for (int j = 1; j < n - 1; j++) sum[j] = odd[0][j] + 2 * sum[j] + odd[1][j];
      for (int j = 1; j < m - 1; j++)
        coarse[i * m + j] = (sum[2 * j - 1] + 2 * sum[2 * j] + sum[2 * j + 1]) / 4;
    }
  }
}

static void correct(float *restrict u, const float *restrict coarse, int n) {
  int m = n / 2 + 1;
#pragma omp parallel for if (n >= LEAST_SHARED)
  for (int i = 1; i < n - 1; i++) {
    const float *a = coarse + i / 2 * m, *b = coarse + (i + 1) / 2 * m;
    for (int j = 0; j < m - 1; j++) {
      u[i * n + 2 * j] += (a[j] + b[j]) / 2;
      u[i * n + 2 * j + 1] += (a[j] + b[j] + a[j + 1] + b[j + 1]) / 4;
    }
  }
}

static void cycle(float *u, const float *f, int n, int level) {
  float *other = grids[level][0];
  smooth(other, u, f, n);
  if (n > 3) {
    int m = n / 2 + 1;
    float *error = grids[level + 1][1], *coarse = grids[level + 1][2];
    restrict_residual(coarse, other, f, n);
    memset(error, 0, 4 * m * m);
    cycle(error, coarse, m, level + 1);
    correct(other, error, n);
  }
  smooth(u, other, f, n);
}

void multigrid(const float *f, float *u, int cycles) {
  memset(u, 0, 4 * FINEST * FINEST);
  while (cycles--) cycle(u, f, FINEST, 0);
}
