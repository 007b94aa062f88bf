// Four workloads by hand, with the compiler's vector types: one row in each lane, several
// independent vectors to hide latency, and lanes refilled where rows differ in length.
#include "native.h"

#define K (N == 8 ? 4 : 3)
void lorenz(const float *in, float *out, int rows) {
#pragma omp parallel for schedule(dynamic, 16)
  for (int first = 0; first < rows; first += K * N) {
    F rho[K], x[K], y[K], z[K];
    EACH(k, K) {
      LANES rho[k][lane] = in[MIN(first + k * N + lane, rows - 1)];
      y[k] = z[k] = (F){0};
      x[k] = y[k] + 1;
    }
    for (int step = 0; step < 100; step++) {
      const float h = 0.002f, ahead[] = {h / 2, h / 2, h, 0}, weight[] = {h / 6, h / 3, h / 3, h / 6};
      EACH(k, K) {
        F a = x[k], b = y[k], c = z[k], nx = a, ny = b, nz = c;
        EACH(stage, 4) {
          F da = b - a, db = a * (rho[k] - c) - b, dc = a * b - 8.f / 3 * c;
          nx += 10 * weight[stage] * da, ny += weight[stage] * db, nz += weight[stage] * dc;
          a = x[k] + 10 * ahead[stage] * da, b = y[k] + ahead[stage] * db, c = z[k] + ahead[stage] * dc;
        }
        x[k] = nx, y[k] = ny, z[k] = nz;
      }
    }
    EACH(k, K) LANES {
      int row = first + k * N + lane;
      if (row < rows) out[3 * row] = x[k][lane], out[3 * row + 1] = y[k][lane], out[3 * row + 2] = z[k][lane];
    }
  }
}
#undef K

// Neighbouring points take about as long, so refilling would not pay here.
#define K 4
void mandelbrot(const float *in, int32_t *out, int rows) {
#pragma omp parallel for schedule(dynamic, 8)
  for (int first = 0; first < rows; first += K * N) {
    F cx[K], cy[K], x[K], y[K];
    I steps[K];
    EACH(k, K) {
      LANES {
        int row = MIN(first + k * N + lane, rows - 1);
        cx[k][lane] = in[2 * row], cy[k][lane] = in[2 * row + 1];
      }
      x[k] = y[k] = (F){0}, steps[k] = (I){0};
    }
    // A point that has left the circle never comes back, so its lane needs no mask.
    for (int step = 0, going = 1; step < 1000 && going; step += 4) {
      I any = {0};
      EACH(i, 4) EACH(k, K) {
        F yy = y[k] * y[k];
        I inside = x[k] * x[k] + yy <= 4;
        steps[k] -= inside;
        if (i == 3) any |= inside;
        y[k] = (x[k] + x[k]) * y[k] + cy[k];
        x[k] = x[k] * x[k] + (cx[k] - yy);
      }
      going = count(any);
    }
    EACH(k, K) LANES if (first + k * N + lane < rows) out[first + k * N + lane] = steps[k][lane];
  }
}
#undef K

static inline U rotate(U x, int turn) {
#if N == 8  // whole bytes move in one instruction
  U order = (U){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + (turn == 16 ? 0x01000302 : 0x00030201);
  if (turn == 16 || turn == 24) return (U)_mm256_shuffle_epi8((__m256i)x, (__m256i)order);
#endif
  return x << turn | x >> (32 - turn);
}

#define K 3
// Threefry-2x32, as JAX's default generator uses it, on the counter (0, number).
static inline __attribute__((always_inline)) void threefry(U *k0, U *k1, uint32_t number, U *x, U *y) {
  const int turns[] = {13, 15, 26, 6, 17, 29, 16, 24};
  U keys[3][K];
  EACH(k, K) {
    keys[0][k] = k0[k], keys[1][k] = k1[k], keys[2][k] = k0[k] ^ k1[k] ^ 0x1BD11BDA;
    x[k] = keys[0][k], y[k] = keys[1][k] + number;
  }
  EACH(round, 5) {
    EACH(i, 4) EACH(k, K) x[k] += y[k], y[k] = rotate(y[k], turns[round % 2 * 4 + i]) ^ x[k];
    EACH(k, K) x[k] += keys[(round + 1) % 3][k], y[k] += keys[(round + 2) % 3][k] + (uint32_t)(round + 1);
  }
}

void epidemic(const uint32_t *in, int32_t *out, int rows) {
  int next = 0;
#pragma omp parallel
  {
    U k0[K] = {0}, k1[K] = {0};
    I healthy[K] = {0}, ill[K] = {0}, row[K];
    EACH(k, K) row[k] = (I){0} - 1;
    for (int more = 1, busy = 1; busy;) {
      EACH(k, K) LANES if (ill[k][lane] <= 0) {
        if (row[k][lane] >= 0) out[row[k][lane]] = healthy[k][lane];
        int taken = more ? __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED) : rows;
        row[k][lane] = (more = taken < rows) ? taken : -1;
        if (more) k0[k][lane] = in[2 * taken], k1[k][lane] = in[2 * taken + 1];
        if (more) healthy[k][lane] = 999, ill[k][lane] = 1;
      }
      busy = 0;
      EACH(k, K) busy += count(ill[k] > 0);
      for (int wasted = 0, going = busy; going && (wasted < K * N || !more); wasted += K * N - going) {
        going = 0;
        U d0[K], d1[K], a[K], b[K];
        threefry(k0, k1, 1, d0, d1);
        threefry(k0, k1, 0, k0, k1);
        threefry(d0, d1, 0, a, b);
        EACH(k, K) {
          F pressure = 1.3f * __builtin_convertvector(healthy[k], F);
          F uniform = (F)((a[k] ^ b[k]) >> 9 | 0x3F800000) - 1;
          I active = ill[k] > 0, spreads = active & (uniform * (pressure + 1000) < pressure);
          healthy[k] += spreads, ill[k] += active - spreads - spreads;
          going += count(ill[k] > 0);
        }
      }
    }
  }
}
#undef K

// The gradient is worked out by hand, and each pair of atoms is visited once.
void molecules(const float *in, float *out, int rows) {
#pragma omp parallel for schedule(dynamic, 2)
  for (int first = 0; first < rows; first += N) {
    F at[192], force[192];
    LANES for (int i = 0; i < 192; i++) at[i][lane] = in[192 * MIN(first + lane, rows - 1) + i];
    memset(force, 0, sizeof force);
    for (int i = 0; i < 192; i += 3) {
      F own[3] = {0};
      for (int j = 0; j < i; j += 3) {
        F d[3];
        EACH(c, 3) d[c] = at[i + c] - at[j + c];
        F distance = root(d[0] * d[0] + d[1] * d[1] + d[2] * d[2]), e = exponential(1 - distance);
        F size = 4 * e * (1 - e) / distance;
        EACH(c, 3) own[c] += size * d[c], force[j + c] -= size * d[c];
      }
      EACH(c, 3) force[i + c] += own[c];
    }
    LANES if (first + lane < rows) for (int i = 0; i < 192; i++) out[192 * (first + lane) + i] = force[i][lane];
  }
}
