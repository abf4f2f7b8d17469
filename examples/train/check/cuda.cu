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

/// Both passes at the size that one rank of the job has, since cuDNN's limits depend on it.
template <zp::Real T>
void run_full_attention(zp::Rank<zp::Cuda>& rank, const Job& job) {
  const zp::Mesh& mesh = job.settings.mesh;
  const bool ring = mesh.cp > 1 && job.settings.options.context == zp::ContextMode::ring;
  const Index head_shares = Index{mesh.tp} * (ring ? 1 : mesh.cp);
  const Index length = job.flags.seq / (ring ? 2 * mesh.cp : 1);
  const Index kv_heads = std::max<Index>(job.model.kv_heads / head_shares, 1);
  const Index heads = kv_heads * (job.model.heads / job.model.kv_heads);
  KernelTrials<typename zp::Cuda::Stream, T>::run_unchecked(
      rank.stream(), rank.memory(), kernels_of(job),
      {job.settings.micro_batch, length, heads, kv_heads, job.model.head_size, 1.0F, true});
}

/// The first two paths that the device takes are the passes of the job's attention.
void test_attention_paths(MachineCheck<zp::Cuda>& check, const Job& job) {
  zp::detail::visit_dtype(job.settings.products,
                          [&]<class T>(T) { run_full_attention<T>(check.rank(), job); });
  const zp::AttentionKernels wanted = job.flags.machine.attention;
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
  const auto paths = [&](auto& machine) { check::test_attention_paths(machine, job); };
  check::check_machine<zeropar::Cuda>(job, {check::state_versions, paths});
}
