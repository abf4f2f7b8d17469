#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/backend/cuda/device.hpp"
#include "zeropar/comm/blocking_call.hpp"
#include "zeropar/comm/process/journal.hpp"

namespace zeropar::detail {

/// Tracks the progress of one rank's NCCL launches on its GPU, with an event after each. The rank's
/// thread only records the events, and the watchdog's observer thread queries them. Ranks that are
/// processes also keep a journal; for other ranks the teams here are null.
class NcclLaunches {
 public:
  NcclLaunches(cuda::Device& device, BlockingCall& call, Journal* journal)
      : device_(device), call_(call), journal_(journal) {
    for (std::uint64_t i = 0; i < ring; ++i) probes_.push_back({cuda::Event(device)});
    device.before_capture = [this] { recording_.clear(); };
    device.after_capture = [this](cudaGraphExec_t graph) { graphs_[graph] = recording_; };
    device.around_replay = [this](cudaGraphExec_t graph, cudaStream_t stream,
                                  const std::function<void()>& launch) {
      const BlockingCall::Scope scope(call_, "a captured step");
      if (journal_ != nullptr) newest_ = journal_->issue(graphs_[graph]);
      launch();
      record(stream, "a captured step");
    };
  }
  NcclLaunches(const NcclLaunches&) = delete;
  NcclLaunches& operator=(const NcclLaunches&) = delete;

  ~NcclLaunches() {
    device_.before_capture = nullptr;
    device_.after_capture = nullptr;
    device_.around_replay = nullptr;
  }

  Team* everyone() const { return journal_ != nullptr ? &journal_->everyone() : nullptr; }
  Team* split(Team* parent, std::span<const int> members) const {
    return journal_ != nullptr ? &journal_->split(*parent, members) : nullptr;
  }

  /// Setting up a communicator waits for the peers as a collective does, but on the host.
  std::uint64_t begin_setup(const Team* team, const char* what) const {
    const Collective call{.kind = Collective::Kind::all_gather, .subject = what};
    return journal_ != nullptr ? journal_->issue(*team, {&call, 1}) : 0;
  }
  void end_setup(std::uint64_t launch) const {
    if (journal_ != nullptr) journal_->finish(launch);
  }

  /// Journals a launch. Call it before NCCL, which may itself wait for a peer. Captured calls are
  /// journalled at each replay.
  void begin(const Team* team, std::span<const Collective> calls, bool capturing) {
    if (journal_ == nullptr) return;
    if (capturing) {
      for (const Collective& call : calls) recording_.emplace_back(*team, call);
    } else {
      newest_ = journal_->issue(*team, calls);
    }
  }

  /// Records the event that follows a launch. Call it once the launch is on `stream`.
  void watch(cudaStream_t stream, const Collective& first) {
    const BlockingCall::Scope scope(call_, first);
    record(stream, first.subject);
  }

  /// Asks the GPU which launches have finished. The query may block in the driver.
  void poll() {
    while (const std::optional<std::uint64_t> launch = pass_oldest()) {
      if (journal_ != nullptr) journal_->finish(*launch);
    }
    ++polls_;
  }

  /// Says that there will be no more polls.
  void stop_following() { following_ = false; }

  // The following never wait for the driver.

  std::uint64_t polls() const { return polls_; }

  /// The number of the oldest launch that the GPU is not known to have passed.
  std::optional<std::uint64_t> oldest() const {
    const std::lock_guard lock(mutex_);
    return following_ && passed_ != recorded_ ? std::optional(passed_) : std::nullopt;
  }

  std::string oldest_name() const {
    const std::lock_guard lock(mutex_);
    return concat("its collective (", probes_[passed_ % ring].subject.data(), ")");
  }

 private:
  /// The ring holds more launches than a host usually queues up.
  static constexpr std::uint64_t ring = 512;

  struct Probe {
    cuda::Event event;
    std::uint64_t launch = 0;
    std::array<char, 96> subject{};
  };

  /// If the ring is full, the newest event is recorded again, so that it covers this launch too.
  void record(cudaStream_t stream, std::string_view subject) {
    std::unique_lock lock(mutex_);
    const bool full = recorded_ - passed_ == ring;
    if (full) --recorded_;
    Probe& probe = probes_[recorded_ % ring];
    lock.unlock();  // recording blocks while the launch queue is full
    // The launch that the event covered until now may be running on another stream.
    if (full)
      cuda::check(cudaStreamWaitEvent(stream, probe.event.handle(), 0), "cudaStreamWaitEvent");
    probe.event.record(stream);
    lock.lock();
    probe.launch = newest_;
    probe.subject[subject.copy(probe.subject.data(), probe.subject.size() - 1)] = '\0';
    ++recorded_;
  }

  std::optional<std::uint64_t> pass_oldest() {
    std::unique_lock lock(mutex_);
    if (passed_ == recorded_) return std::nullopt;
    const Probe& oldest = probes_[passed_ % ring];
    lock.unlock();  // the rank's thread touches only newer ones
    const cudaError_t status = cudaEventQuery(oldest.event.handle());
    if (status == cudaErrorNotReady) return std::nullopt;
    cuda::check(status, "work on the GPU");
    lock.lock();
    ++passed_;
    return oldest.launch;
  }

  cuda::Device& device_;
  BlockingCall& call_;
  Journal* journal_;
  std::uint64_t newest_ = 0;
  std::vector<Journal::Entry> recording_;
  std::map<cudaGraphExec_t, std::vector<Journal::Entry>> graphs_;

  std::atomic<std::uint64_t> polls_ = 0;
  std::atomic<bool> following_ = true;
  mutable std::mutex mutex_;  // never held across a CUDA call
  std::deque<Probe> probes_;
  std::uint64_t recorded_ = 0, passed_ = 0;
};

}  // namespace zeropar::detail
