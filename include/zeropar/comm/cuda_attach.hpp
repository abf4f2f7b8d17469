#pragma once

#include <memory>
#include <optional>

#include "zeropar/comm/cuda_attach_options.hpp"
#include "zeropar/comm/nccl.hpp"
#include "zeropar/comm/rank.hpp"
#include "zeropar/core/unit_settings.hpp"

namespace zeropar {

namespace detail {

template <class B>
class NcclAttachment {
 public:
  NcclAttachment(ncclComm_t communicator, const CudaAttachOptions& options)
      : job_(1, checked_deadline(options.deadline, "attach")),
        device_(gpu_of(communicator, options),
                {options.stream, options.cublas, options.allocator}) {
    NcclVersion().require_supported();
    const int index = ask(ncclCommUserRank, communicator);
    const int size = ask(ncclCommCount, communicator);
    const Mesh mesh = options.mesh.value_or(Mesh{.dp = size});
    mesh.validate();
    NcclWatchdog::Options watching{index, options.deadline};
    watching.on_failure = options.on_failure;
    rank_.emplace(mesh, device_,
                  std::make_unique<Nccl>(std::make_shared<NcclWatchdog>(job_, device_, watching),
                                         communicator, index, size, why_not_capturable(options)));
  }
  NcclAttachment(const NcclAttachment&) = delete;
  NcclAttachment& operator=(const NcclAttachment&) = delete;
  ~NcclAttachment() { rank_->drain(); }

  Rank<B>& rank() { return *rank_; }

 private:
  template <class Question>
  static int ask(Question question, ncclComm_t communicator) {
    require(communicator != nullptr, "attach: the NCCL communicator is null");
    int answer = 0;
    const ncclResult_t status = question(communicator, &answer);
    require(status == ncclSuccess,
            "attach: the NCCL communicator is not ready: ", ncclGetErrorString(status));
    return answer;
  }

  static const char* why_not_capturable(const CudaAttachOptions& options) {
    if (options.stream == nullptr || options.stream == cudaStreamLegacy)
      return "the rank is attached to CUDA's legacy stream; give it another";
    cudaStream_t of_cublas = options.stream;
    if (options.cublas != nullptr)
      cuda::check(cublasGetStream(options.cublas, &of_cublas), "cublasGetStream");
    return of_cublas == options.stream ? nullptr
                                       : "the borrowed cuBLAS handle is on another stream";
  }

  static DeviceOptions gpu_of(ncclComm_t communicator, const CudaAttachOptions& options) {
    const int ordinal = ask(ncclCommCuDevice, communicator);
    int current = 0;
    cuda::check(cudaGetDevice(&current), "cudaGetDevice");
    require(current == ordinal, "attach: the communicator is on GPU ", ordinal,
            ", but the current one is ", current, "; call cudaSetDevice first");
    return {.local_rank = ordinal, .local_ranks = ordinal + 1, .attention = options.attention};
  }

  ThreadJob job_;
  typename B::Device device_;
  std::optional<Rank<B>> rank_;
};

template <class B>
std::shared_ptr<Rank<B>> attached_rank(ncclComm_t communicator, const CudaAttachOptions& options) {
  const auto attachment = std::make_shared<NcclAttachment<B>>(communicator, options);
  return {attachment, &attachment->rank()};
}

}  // namespace detail

/// Creates a rank on your own NCCL communicator and GPU, as an alternative to `launch`. All ranks
/// must call this together. The rank does not reconfigure the resources that it borrows, and they
/// must outlive it.
template <std::same_as<Cuda> B = Cuda>
std::shared_ptr<Rank<B>> attach(ncclComm_t communicator, const CudaAttachOptions& options = {}) {
  detail::depend_on(detail::every_unit_or_none_that_attaches_to_nccl_must_be_cuda);
  return detail::attached_rank<B>(communicator, options);
}

}  // namespace zeropar
