#include <string>

#include "../backends.hpp"
#include "machine_check.hpp"
#include "zeropar/comm/cuda_launch.hpp"

namespace train::check {
namespace {

namespace cuda = zp::detail::cuda;

std::string cuda_version(cudaError_t (*ask)(int*)) {
  int version = 0;
  cuda::check(ask(&version), "asking for CUDA's version");
  return concat(version / 1000, '.', version % 1000 / 10);
}

std::string cublas_version() {
  std::string text;
  for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int number = 0;
    cuda::check(cublasGetProperty(part, &number), "cublasGetProperty");
    text += concat(text.empty() ? "" : ".", number);
  }
  return text;
}

void state_versions(MachineCheck<zp::Cuda>& check) {
  check.state("CUDA", concat("runtime ", cuda_version(cudaRuntimeGetVersion), ", driver ",
                             cuda_version(cudaDriverGetVersion)));
  check.state("cuBLAS", cublas_version());
  check.state("NCCL", zp::detail::NcclVersion().name());
}

}  // namespace
}  // namespace train::check

void train::check_cuda(const Job& job) {
  check::check_machine<zeropar::Cuda>(job, {check::state_versions});
}
