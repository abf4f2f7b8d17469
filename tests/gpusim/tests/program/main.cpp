// A whole program of several units, which program_test.cpp runs under different environments.
#include <cuda_runtime.h>
#include <sys/resource.h>

#include <cstdio>
#include <string_view>

void add_team_size(int* value);
void add_configured_amount(int* value);

int main(int argc, char** argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  int* value = nullptr;
  cudaError_t status = cudaMalloc(&value, 2 << 20);
  if (status == cudaSuccess) {
    cudaMemset(value, 0, sizeof(int));
    add_team_size(value);
    add_configured_amount(value);
    status = cudaGetLastError();
  }
  int result = 0;
  if (status == cudaSuccess) status = cudaMemcpy(&result, value, sizeof(int), cudaMemcpyDefault);
  if (mode == "ignore-fault") cudaFree(value + 1);
  if (mode == "dereference") {
    const rlimit no_core_file{0, 0};
    setrlimit(RLIMIT_CORE, &no_core_file);
    result = *value;
  }
  std::printf("%s %d\n", cudaGetErrorName(status), result);
}
