/* Prints one core's float32 multiply-add rate in GFLOP/s: the best of several bursts of independent chains. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12 /* enough to hide the latency, and few enough for the registers */
#define TURNS 20000000L

typedef float vector __attribute__((vector_size(4 * LANES)));

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
  volatile float opaque = 0.5f;
  double best = 0;
  for (int burst = 0; burst < 10; burst++) {
    vector chains[CHAINS], factor = (vector){0} + opaque, term = factor + opaque;
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = factor + (float)chain;
    double start = now();
    for (long turn = 0; turn < TURNS; turn++)
#pragma GCC unroll 12
      for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * factor + term;
    double rate = 2e-9 * LANES * CHAINS * TURNS / (now() - start);
    for (int chain = 1; chain < CHAINS; chain++) chains[0] += chains[chain];
    for (int lane = 0; lane < LANES; lane++) opaque = chains[0][lane] > 0 ? 0.5f : 0.25f;
    best = rate > best ? rate : best;
  }
  printf("%f\n", best);
}
