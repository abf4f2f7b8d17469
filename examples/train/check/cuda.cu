#include <algorithm>
#include <string>
#include <vector>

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
  check.state("cuDNN", zp::detail::cudnn::installation().describe());
}

/// The first two paths that a device has taken are the passes of the job's attention.
void test_attention_paths(MachineCheck<zp::Cuda>& check, zp::AttentionKernels wanted) {
  const std::vector<cuda::AttentionPath>& paths = check.rank().device().attention_paths();
  for (const bool backward : {false, true}) {
    const auto found = std::ranges::find(paths, backward, &cuda::AttentionPath::backward);
    const cuda::AttentionPath path =
        found != paths.end() ? *found : cuda::AttentionPath{.why_not = "it did not run"};
    const bool fails = found == paths.end() || path.disagreement ||
                       (wanted == zp::AttentionKernels::cudnn && !path.on_cudnn);
    check.test(backward ? "Attention's backward pass" : "Attention's forward pass",
               fails ? path.why_not : "",
               path.on_cudnn ? "on cuDNN" : "on the builtin kernels, because " + path.why_not);
  }
}

}  // namespace
}  // namespace train::check

void train::check_cuda(const Job& job) {
  const auto paths = [&](auto& machine) {
    check::test_attention_paths(machine, job.flags.attention);
  };
  check::check_machine<zeropar::Cuda>(job, {check::state_versions, paths});
}
