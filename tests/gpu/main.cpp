// The GPU tests' entry point, for real GPUs and for the simulator alike.

#include <cuda_runtime_api.h>

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#ifdef ZEROPAR_GPUSIM
#include "gpusim/control.hpp"
#endif

/// gpu_tests GPUS_NEEDED [doctest's options]
int main(int argc, char** argv) {
  constexpr int skipped = 77;
  // `launch` would set this itself, but not after the kernels' tests have used a GPU.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
  const int needed = argc > 1 ? std::stoi(argv[1]) : 1;
  int found = 0;
  if (cudaGetDeviceCount(&found) != cudaSuccess || found < needed) {
    std::printf("skipped: these tests need %d GPUs, and there are %d\n", needed, found);
    return skipped;
  }
  const int status = doctest::Context(argc, argv).run();
#ifdef ZEROPAR_GPUSIM
  for (const std::string& kernel : gpusim::unlaunched_kernels()) {
    std::printf("never launched: %s\n", kernel.c_str());
  }
#endif
  return status;
}
