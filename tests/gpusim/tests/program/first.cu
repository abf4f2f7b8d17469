#include "kernel.cuh"

void add_team_size(int* value) {
  int threads = 0;
#pragma omp parallel num_threads(2) reduction(+ : threads)
  threads += 1;
  add<<<1, 1>>>(value, threads);
}
