// Fused multiply-adds that depend on nothing but themselves, to measure the most that a core can do.
// VECTOR_BYTES is given by the script that compiles this.

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

// Enough independent sums to fill every FMA unit's pipeline, and few enough for 16 registers.
#define SUMS 12

// Returns the number of multiply-adds done. The result is written out so that the work is not optimised away.
double multiply_add(long repeats, float* result) {
  const Vector zero = {0}, factor = zero + result[0], addend = zero + result[1];
  Vector sums[SUMS];
  for (int i = 0; i < SUMS; ++i) sums[i] = zero + (float)i;
  for (long repeat = 0; repeat < repeats; ++repeat) {
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * factor + addend;
  }
  Vector total = zero;
  for (int i = 0; i < SUMS; ++i) total += sums[i];
  __builtin_memcpy(result, &total, sizeof total);
  return (double)repeats * SUMS * (VECTOR_BYTES / sizeof(float));
}
