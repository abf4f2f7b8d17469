#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/backend/cuda/cuda.hpp"
#include "zeropar/comm/nccl_watchdog.hpp"

namespace zeropar {

/// Implements collectives with NCCL. Each rank has its own GPU, and may be a thread or a process.
class Nccl final : public Communicator<Cuda> {
 public:
  /// Joins the job's communicator. `threads` is the job if its ranks are threads, and null
  /// otherwise. `orders_launches` says whether NCCL's implicit launch order is on in this process.
  Nccl(std::shared_ptr<detail::NcclWatchdog> watchdog, const ncclUniqueId& id, int rank, int size,
       detail::ThreadJob* threads, bool orders_launches)
      : watchdog_(std::move(watchdog)),
        rank_(rank),
        size_(size),
        threads_(threads),
        team_(launches().everyone()),
        orders_launches_(orders_launches) {
    std::vector<int> everyone(detail::to_size(size));
    std::iota(everyone.begin(), everyone.end(), 0);
    find_barrier(everyone);
    ncclConfig_t config = version_.config();
    const std::uint64_t launch = launches().begin_setup(team_, "the start of NCCL");
    call("its start-up", [&] {
      const ncclResult_t status = ncclCommInitRankConfig(&handle_, size, id, rank, &config);
      watchdog_->adopt(handle_);
      return status;
    });
    launches().end_setup(launch);
  }

  /// Borrows the caller's communicator. The watchdog does not own it, and so neither aborts nor
  /// destroys it.
  Nccl(std::shared_ptr<detail::NcclWatchdog> watchdog, ncclComm_t borrowed, int rank, int size,
       const char* why_not_capturable)
      : watchdog_(std::move(watchdog)),
        handle_(borrowed),
        rank_(rank),
        size_(size),
        threads_(nullptr),
        team_(nullptr),
        obstacle_(why_not_capturable) {
    borrowed_ = true;
  }

  /// Creates a subgroup of the job's communicator.
  Nccl(Nccl& parent, std::span<const int> members)
      : watchdog_(parent.watchdog_),
        rank_(static_cast<int>(std::find(members.begin(), members.end(), parent.rank_) -
                               members.begin())),
        size_(static_cast<int>(members.size())),
        threads_(parent.threads_),
        team_(launches().split(parent.team_, members)),
        generation_(++parent.subgroups_) {
    find_barrier({members.begin(), members.end()});
    // An axis that spans the job needs no second set of NCCL's buffers.
    if (size_ == parent.size_) {
      handle_ = parent.handle_;
      return;
    }
    const std::uint64_t launch = launches().begin_setup(parent.team_, "splitting the mesh");
    // NCCL's own thread writes the child, perhaps after this constructor has thrown.
    ncclComm_t& child = parent.child_ = nullptr;
    // Without a config the child would block whenever a borrowed parent does.
    ncclConfig_t config = version_.config();
    const auto split = [&] {
      return ncclCommSplit(parent.handle_, members.front(), rank_, &child, &config);
    };
    watchdog_->call(parent.handle_, "splitting the mesh", split, [&] {
      handle_ = std::atomic_ref(child).load();
      return handle_ != nullptr && parent.close_call();
    });
    watchdog_->adopt(handle_);
    call("splitting the mesh", [] { return ncclSuccess; });  // the child has a state of its own
    launches().end_setup(launch);
  }

  int size() const override { return size_; }
  int rank() const override { return rank_; }

  void run(std::span<const Collective> calls, Cuda::Stream& stream) override {
    if (calls.empty()) return;
    const bool transfers = detail::are_transfers(calls, rank_, size_);
    const bool capturing = stream.capturing();
    launches().begin(team_, calls, capturing);
    // Threads leave a launch together. A thread that ran ahead could enter a call that waits for
    // its GPU, such as an allocation or a kernel's first load. It would then hold a driver lock
    // that its peers need for their part of the collective.
    if (threads_ == nullptr) {
      launch(calls, stream);
    } else if (transfers) {
      threads_->pair_up(*barrier_, rank_, calls, [&](auto /*theirs*/) { launch(calls, stream); });
    } else {
      threads_->meet(*barrier_, rank_, calls);
      launch(calls, stream);
      threads_->meet(*barrier_, rank_, calls);
    }
    if (!capturing) launches().watch(stream.handle(), calls.front());
  }

  std::unique_ptr<Communicator<Cuda>> subgroup(std::span<const int> members) override {
    return std::make_unique<Nccl>(*this, members);
  }

  void abort(const std::exception_ptr& cause) noexcept override { watchdog_->abort(cause); }

  const char* why_not_capturable() const override {
    return threads_ != nullptr
               ? "NCCL can deadlock in graphs when one process drives several GPUs; start one "
                 "process per GPU"
               : obstacle_;
  }

  bool orders_launches() const override { return orders_launches_; }

  bool is_borrowed() const override { return borrowed_; }

  std::string describe(bool groups_overlap) const override {
    return version_.name() + (groups_overlap ? ", groups overlap" : ", groups take turns");
  }

 private:
  struct Shared {
    explicit Shared(const std::vector<int>& members) : barrier(members) {}

    detail::ThreadJob::Barrier barrier;
  };

  struct Detour {
    explicit Detour(Cuda::Device& device)
        : stream(device, detail::StreamRole::side), event(device) {}

    Cuda::Stream stream;
    Cuda::Event event;
  };

  detail::NcclLaunches& launches() const { return watchdog_->launches(); }

  void find_barrier(const std::vector<int>& members) {
    if (threads_ == nullptr) return;
    barrier_ = &threads_->group<Shared>({generation_, members.front()}, members).barrier;
  }

  /// A non-blocking communicator launches from a thread of its own, where `cudaStreamPerThread` is
  /// another stream. So such a launch takes a detour through a stream that has a real handle.
  void launch(std::span<const Collective> calls, Cuda::Stream& stream) {
    if (stream.handle() != cudaStreamPerThread) return launch_directly(calls, stream);
    if (!detour_) detour_ = std::make_unique<Detour>(watchdog_->device());
    stream.record(detour_->event);
    detour_->stream.wait(detour_->event);
    launch_directly(calls, detour_->stream);
    detour_->stream.record(detour_->event);
    stream.wait(detour_->event);
  }

  void launch_directly(std::span<const Collective> calls, const Cuda::Stream& stream) {
    call(calls.front(), [&] {
      ncclResult_t status = ncclGroupStart();
      if (status != ncclSuccess) return status;
      for (const Collective& one : calls) {
        if (went_well(status) && one.count > 0) status = issue(one, stream.handle());
      }
      const ncclResult_t ended = ncclGroupEnd();
      return went_well(status) ? ended : status;
    });
  }

  template <class What, class Calls>
  void call(const What& what, const Calls& calls) {
    watchdog_->call(handle_, what, calls, [&] { return close_call(); });
  }

  /// Some versions of NCCL clear a finished call's thread-local state only in the next call on the
  /// same communicator, and crash if another one comes first. Any call will do.
  bool close_call() const {
    int size = 0;
    return ncclCommCount(handle_, &size) == ncclSuccess;
  }

  static bool went_well(ncclResult_t status) {
    return status == ncclSuccess || status == ncclInProgress;
  }

  ncclResult_t issue(const Collective& one, cudaStream_t stream) const {
    const std::size_t count = detail::to_size(one.count);
    const ncclDataType_t type = detail::by_dtype(one.dtype, ncclFloat32, ncclBfloat16, ncclFloat16);
    switch (one.kind) {
      case Collective::Kind::all_reduce:
        return ncclAllReduce(one.from, one.to, count, type, ncclSum, handle_, stream);
      case Collective::Kind::reduce_scatter:
        return ncclReduceScatter(one.from, one.to, count, type, ncclSum, handle_, stream);
      case Collective::Kind::all_gather:
        return ncclAllGather(one.from, one.to, count, type, handle_, stream);
      case Collective::Kind::send:
        return ncclSend(one.from, count, type, one.peer, handle_, stream);
      case Collective::Kind::receive:
        return ncclRecv(one.to, count, type, one.peer, handle_, stream);
      case Collective::Kind::all_to_all: break;
    }
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < size_ && went_well(status); ++peer) {
      const Index offset = peer * one.count * size_of(one.dtype);
      status = ncclSend(static_cast<const std::byte*>(one.from) + offset, count, type, peer,
                        handle_, stream);
      if (!went_well(status)) break;
      status =
          ncclRecv(static_cast<std::byte*>(one.to) + offset, count, type, peer, handle_, stream);
    }
    return status;
  }

  ncclComm_t child_ = nullptr;  // before the watchdog, so that it outlasts an abort
  std::shared_ptr<detail::NcclWatchdog> watchdog_;  // owns the handles
  detail::NcclVersion version_;
  std::unique_ptr<Detour> detour_;
  ncclComm_t handle_ = nullptr;
  int rank_, size_;
  detail::ThreadJob* threads_;
  detail::Team* team_;  // if the ranks are processes
  bool orders_launches_ = false, borrowed_ = false;
  const char* obstacle_ = nullptr;  // to capturing
  detail::ThreadJob::Barrier* barrier_ = nullptr;
  int generation_ = 0;  // tells apart groups that have the same first member
  int subgroups_ = 0;
};

}  // namespace zeropar
