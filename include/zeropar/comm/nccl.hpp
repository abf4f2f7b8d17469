#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "zeropar/backend/cuda/cuda.hpp"
#include "zeropar/comm/nccl_watchdog.hpp"

namespace zeropar {

/// Collectives between GPUs, one for each rank, whether the ranks are threads or processes.
class Nccl final : public Communicator<Cuda> {
 public:
  /// Joins the job's communicator. `ranks_are_threads` rules out graph capture.
  Nccl(std::shared_ptr<detail::NcclWatchdog> watchdog, const ncclUniqueId& id, int rank, int size,
       bool ranks_are_threads)
      : watchdog_(std::move(watchdog)), rank_(rank), size_(size), threads_(ranks_are_threads) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    watchdog_->call(handle_, "its start-up", [&] {
      const ncclResult_t status = ncclCommInitRankConfig(&handle_, size, id, rank, &config);
      watchdog_->adopt(handle_);
      return status;
    });
  }

  Nccl(Nccl& parent, std::span<const int> members)
      : watchdog_(parent.watchdog_),
        rank_(static_cast<int>(std::find(members.begin(), members.end(), parent.rank_) -
                               members.begin())),
        size_(static_cast<int>(members.size())),
        threads_(parent.threads_) {
    // An axis that spans the job needs no second set of NCCL's buffers.
    if (size_ == parent.size_) {
      handle_ = parent.handle_;
      return;
    }
    // NCCL's own thread writes the child, perhaps after this constructor has thrown.
    ncclComm_t& child = parent.child_ = nullptr;
    watchdog_->call(parent.handle_, "splitting the mesh", [&] {
      return ncclCommSplit(parent.handle_, members.front(), rank_, &child, nullptr);
    });
    handle_ = child;
    detail::require(handle_ != nullptr, "ncclCommSplit finished without a communicator");
    watchdog_->call(handle_, "splitting the mesh", [&] {
      watchdog_->adopt(handle_);
      return ncclInProgress;  // the child has a state of its own to wait for
    });
  }

  int size() const override { return size_; }
  int rank() const override { return rank_; }

  void run(std::span<const Collective> calls, Cuda::Stream& stream) override {
    watchdog_->call(handle_, calls.front(), [&] {
      ncclResult_t status = ncclGroupStart();
      if (status != ncclSuccess) return status;
      for (const Collective& call : calls) {
        if (went_well(status) && call.count > 0) status = issue(call, stream.handle());
      }
      const ncclResult_t ended = ncclGroupEnd();
      return went_well(status) ? ended : status;
    });
    if (!stream.capturing()) watchdog_->watch(stream.handle(), calls.front().subject);
  }

  std::unique_ptr<Communicator<Cuda>> subgroup(std::span<const int> members) override {
    return std::make_unique<Nccl>(*this, members);
  }

  void abort(const std::exception_ptr& cause) noexcept override { watchdog_->abort(cause); }

  const char* why_not_capturable() const override {
    return threads_ ? "NCCL can deadlock in graphs when one process drives several GPUs; start one "
                      "process per GPU"
                    : nullptr;
  }

 private:
  static bool went_well(ncclResult_t status) {
    return status == ncclSuccess || status == ncclInProgress;
  }

  ncclResult_t issue(const Collective& call, cudaStream_t stream) const {
    const std::size_t count = detail::to_size(call.count);
    const ncclDataType_t type = call.dtype == DType::fp32   ? ncclFloat32
                                : call.dtype == DType::bf16 ? ncclBfloat16
                                                            : ncclFloat16;
    switch (call.kind) {
      case Collective::Kind::all_reduce:
        return ncclAllReduce(call.from, call.to, count, type, ncclSum, handle_, stream);
      case Collective::Kind::reduce_scatter:
        return ncclReduceScatter(call.from, call.to, count, type, ncclSum, handle_, stream);
      case Collective::Kind::all_gather:
        return ncclAllGather(call.from, call.to, count, type, handle_, stream);
      case Collective::Kind::all_to_all: break;
    }
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < size_ && went_well(status); ++peer) {
      const Index offset = peer * call.count * size_of(call.dtype);
      status = ncclSend(static_cast<const std::byte*>(call.from) + offset, count, type, peer,
                        handle_, stream);
      if (!went_well(status)) break;
      status =
          ncclRecv(static_cast<std::byte*>(call.to) + offset, count, type, peer, handle_, stream);
    }
    return status;
  }

  ncclComm_t child_ = nullptr;  // before the watchdog, so that it outlasts an abort
  std::shared_ptr<detail::NcclWatchdog> watchdog_;  // owns the handles
  ncclComm_t handle_ = nullptr;
  int rank_, size_;
  bool threads_;
};

}  // namespace zeropar
