/* Plain scalar dynamic program for memory-persistent checkpointing of a heterogeneous chain
 * (Beaumont, Eyraud-Dubois, Herrmann, Joly, Shilova, hal-02352969, Algorithm 1), as a speed baseline.
 * Loop order: memory, length, first stage, split point; dense [m][s][t] cost and choice tables.
 * It keeps ColossalAI's memory thresholds, whose optimum can differ: use it for speed only.
 * stdin : n budget, ftime[n], btime[n+1], x[n+1], xbar[n+1], ftmp[n], btmp[n+1]   (budget includes x[0])
 * stdout: optimum (or inf), CPU seconds, wall seconds. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double seconds(clockid_t c) {
  struct timespec t;
  clock_gettime(c, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}
static double *read_times(long count) {
  double *v = calloc(count + 2, sizeof *v);
  for (long k = 0; k < count; k++) if (scanf("%lf", v + k) != 1) exit(2);
  return v;
}
static long *read_sizes(long count) {
  long *v = calloc(count + 2, sizeof *v);
  for (long k = 0; k < count; k++) if (scanf("%ld", v + k) != 1) exit(2);
  return v;
}
static long larger(long a, long b) { return a > b ? a : b; }

int main(void) {
  long n, budget;
  if (scanf("%ld %ld", &n, &budget) != 2 || n < 1 || budget < 0) return 2;
  double *uf = read_times(n), *ub = read_times(n + 1);
  long *a = read_sizes(n + 1), *abar = read_sizes(n + 1), *of = read_sizes(n), *ob = read_sizes(n + 1);
  double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID), wall = seconds(CLOCK_MONOTONIC);
  long w = n + 1; /* stage n is the loss */
  double *opt = calloc((budget + 1) * w * w, sizeof *opt);
  long *choice = calloc((budget + 1) * w * w, sizeof *choice);
  if (!opt || !choice) return 3;
#define AT(m, s, t) (((m) * w + (s)) * w + (t))
  for (long m = 0; m <= budget; m++) {
    for (long s = 0; s <= n; s++)
      opt[AT(m, s, s)] = m >= a[s + 1] + abar[s + 1] + larger(of[s], ob[s]) ? uf[s] + ub[s] : INFINITY;
    for (long len = 1; len <= n; len++)
      for (long s = 0, t = len; t <= n; s++, t++) {
        long sweep = a[s + 1] + of[s]; /* memory to run s..t-1 forward keeping nothing */
        for (long k = s + 1; k < t; k++) sweep = larger(sweep, a[k] + a[k + 1] + of[k]);
        double best = INFINITY, forward = 0;
        long pick = -1;
        if (m >= a[t + 1] + sweep) {
          for (long k = s + 1; k <= t; k++) { /* checkpoint the input of stage k */
            forward += uf[k - 1];
            if (m < a[k]) continue;
            double c = forward + opt[AT(m - a[k], k, t)] + opt[AT(m, s, k - 1)];
            if (c < best) best = c, pick = k;
          }
          if (m >= abar[s + 1]) { /* record everything of stage s */
            double c = opt[AT(m, s, s)] + opt[AT(m - abar[s + 1], s + 1, t)];
            if (c < best) best = c, pick = 0;
          }
        }
        opt[AT(m, s, t)] = best;
        choice[AT(m, s, t)] = pick;
      }
  }
  long top = budget - a[0];
  volatile long first_choice = top < 0 ? -1 : choice[AT(top, 0, n)]; /* keeps the choice table live */
  (void)first_choice;
  printf("%.17g %.4f %.4f\n", top < 0 ? INFINITY : opt[AT(top, 0, n)],
         seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu, seconds(CLOCK_MONOTONIC) - wall);
  return 0;
}
