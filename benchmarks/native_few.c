// Four workloads with few rows by hand: a thread for each row, and vectors along a row's arrays.
// Roots and divisions are exact, as they are in JAX.
#include "native.h"

#define ALIGNED __attribute__((aligned(64)))

static inline F load(const float *at) {
  F x;
  memcpy(&x, at, sizeof x);
  return x;
}

static inline void store(float *at, F x) { memcpy(at, &x, sizeof x); }

static inline F sigmoid(F x) { return 1 / (1 + exponential(-x)); }

// `weights` has the columns of w, then those of u, and then b.
void recurrent_net(const float *in, float *out, int rows, int steps, const float *weights) {
#pragma omp parallel for schedule(dynamic)
  for (int row = 0; row < rows; row++) {
    F columns[41][96 / N];
    float h[32] ALIGNED = {0};
    memcpy(columns, weights, sizeof columns);
    for (int step = 0; step < steps; step++) {
      const float *x = in + ((size_t)row * steps + step) * 8;
      F sums[96 / N], last[32 / N];
      EVERY(i, 96 / N) sums[i] = columns[40][i];
      for (int k = 0; k < 8; k++) EVERY(i, 96 / N) sums[i] += x[k] * columns[k][i];
      EVERY(i, 32 / N) last[i] = sums[64 / N + i], sums[64 / N + i] = (F){0};
      for (int k = 0; k < 32; k++) EVERY(i, 96 / N) sums[i] += h[k] * columns[8 + k][i];
      EVERY(i, 32 / N) {
        F reset = sigmoid(sums[i]), keep = sigmoid(sums[32 / N + i]);
        F fresh = 2 * sigmoid(2 * (last[i] + reset * sums[64 / N + i])) - 1;
        store(h + i * N, fresh + keep * (load(h + i * N) - fresh));
      }
    }
    memcpy(out + 32 * row, h, sizeof h);
  }
}

void burgers(const float *in, float *out, int rows, int steps, const float *start) {
#pragma omp parallel for schedule(dynamic)
  for (int row = 0; row < rows; row++) {
    float grids[2][16 + 512 + 48] ALIGNED, *u = grids[0] + 16, *next = grids[1] + 16, *old;
    float viscosity = in[row];
    memcpy(u, start, 512 * sizeof *u);
    for (int step = 0; step < steps; step++, old = u, u = next, next = old) {
      u[-1] = u[511], u[512] = u[0];
      // Starting one vector in gives the two stores above time to finish.
      _Pragma("GCC unroll 4") for (int k = N; k < 512 + N; k += N) {
        int i = k % 512;
        F left = load(u + i - 1), here = load(u + i), right = load(u + i + 1);
        store(next + i, here - 0.05f * here * (right - left) + viscosity * (left + right - 2 * here));
      }
    }
    memcpy(out + 512 * row, u, 512 * sizeof *u);
  }
}

void plate(const float *in, float *out, int rows, int steps, const float *start) {
#pragma omp parallel for schedule(dynamic)
  for (int row = 0; row < rows; row++) {
    float grids[2][96 * 96 + 80] ALIGNED, *u = grids[0], *next = grids[1], *old;
    float conductivity = in[row];
    EVERY(i, 2) memcpy(grids[i], start, 96 * 96 * sizeof *u);
    for (int step = 0; step < steps; step++, old = u, u = next, next = old) {
      for (int i = 96; i < 95 * 96; i += 96) {
        // Whole lines keep the stores aligned. Their two ends are then put back.
        EVERY(k, 96 / N) {
          const float *at = u + i + k * N;
          F around = load(at - 96) + load(at + 96) + load(at - 1) + load(at + 1);
          store(next + i + k * N, load(at) + conductivity * (around - 4 * load(at)));
        }
        next[i] = u[i], next[i + 95] = u[i + 95];
      }
    }
    memcpy(out + 96 * 96 * row, u, 96 * 96 * sizeof *u);
  }
}

void cluster(const float *in, float *out, int rows, int steps, const float *masses) {
#pragma omp parallel for schedule(dynamic)
  for (int row = 0; row < rows; row++) {
    float x[3][64] ALIGNED, v[3][64] ALIGNED = {0}, h = 0.001f;
    for (int i = 0; i < 192; i++) x[i % 3][i / 3] = in[192 * row + i];
    for (int step = 0; step < steps; step++) {
      EVERY(c, 3) for (int i = 0; i < 64; i++) x[c][i] += h / 2 * v[c][i];
      for (int i = 0; i < 64; i += N) {
        F own[3], pull[3] = {0};
        EVERY(c, 3) own[c] = load(x[c] + i);
        for (int j = 0; j < 64; j++) {
          F apart[3], square = (F){0} + 0.01f;
          EVERY(c, 3) apart[c] = x[c][j] - own[c], square += apart[c] * apart[c];
          F size = masses[j] / (square * root(square));
          EVERY(c, 3) pull[c] += size * apart[c];
        }
        EVERY(c, 3) store(v[c] + i, load(v[c] + i) + h * pull[c]);
      }
      EVERY(c, 3) for (int i = 0; i < 64; i++) x[c][i] += h / 2 * v[c][i];
    }
    for (int i = 0; i < 192; i++) out[192 * row + i] = x[i % 3][i / 3];
  }
}

// Multiply-adds on registers alone. Returns how many operations on floats each thread did.
double peak(float *out, int steps) {
#pragma omp parallel
  {
    F sums[12], x = load(out), y = load(out + N);
    EVERY(i, 12) sums[i] = x + (float)i;
    for (int step = 0; step < steps; step++) EVERY(i, 12) sums[i] = sums[i] * x + y;
    EVERY(i, 11) sums[11] += sums[i];
    store(out + 2 * N, sums[11]);
  }
  return 24.0 * N * steps;
}
