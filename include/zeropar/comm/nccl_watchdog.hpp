#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/comm/nccl_timekeeper.hpp"
#include "zeropar/comm/process/monitor.hpp"

namespace zeropar::detail {

/// Owns one rank's NCCL communicators, and makes sure that none of them hangs it.
///
/// An observer thread asks the GPU for its progress and NCCL for asynchronous errors. The
/// timekeeper's thread notices the deadline and the failure of a peer. Either then has every
/// communicator aborted. A mutex keeps two threads from being inside NCCL at once, unless one of
/// them is stuck in there.
class NcclWatchdog {
 public:
  struct Options {
    int rank;
    std::chrono::milliseconds deadline;
    /// The monitor of a rank that is a process. It can name the rank that caused a timeout, so it
    /// acts first. The timekeeper's deadline comes later, in case the monitor is stuck too.
    Monitor* monitor = nullptr;
    /// Whether the process may be ended if an abort does not free the rank.
    bool ends_process = false;
    /// Runs beside the aborts.
    std::function<void()> on_failure{};
  };

  NcclWatchdog(ThreadJob& job, cuda::Device& device, const Options& options)
      : job_(job),
        monitor_(options.monitor),
        device_(device),
        rank_(options.rank),
        launches_(device, call_, monitor_ != nullptr ? &monitor_->journal() : nullptr),
        aborts_(device, inside_, options.on_failure),
        timekeeper_({job, call_, launches_, aborts_}, rank_, options.deadline,
                    monitor_ != nullptr ? monitor_->patience() : std::chrono::milliseconds(0),
                    options.ends_process,
                    [this](const std::exception_ptr& cause) { abort(cause); }),
        observer_([this](const std::stop_token& stop) { observe(stop); }) {}
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;

  /// The timekeeper stays alive throughout the shutdown, since each step of it can hang.
  ~NcclWatchdog() {
    try {
      stop_observer();
      job_.rethrow();
      std::vector<ncclComm_t> communicators;
      aborts_.list(communicators);
      for (; !communicators.empty(); communicators.pop_back()) close(communicators.back());
    } catch (...) {
      abort(std::current_exception());
    }
    aborts_.finish();
  }

  /// Makes NCCL calls on `communicator`, and returns once their work is on its stream and `done()`.
  /// `calls` returns their status; one that creates a communicator passes it to `adopt`.
  template <class What, class Calls, class Done>
  void call(const ncclComm_t& communicator, const What& what, const Calls& calls,
            const Done& done) {
    try {
      const BlockingCall::Scope scope(call_, what);
      const std::lock_guard lock(inside_);
      device_.rethrow_failure();
      const Clock::time_point start = Clock::now();
      const ncclResult_t status = calls();
      device_.rethrow_failure();  // if an abort has ended the calls, the communicator is gone
      require_success(status, what);
      // Always query the state: a split, for example, reports success while it is still in
      // progress.
      for (ncclResult_t state{}; (state = state_of(communicator)) != ncclSuccess || !done();) {
        require_success(state, what);
        give_way(Clock::now() - start);
        device_.rethrow_failure();
      }
    } catch (...) {
      abort(std::current_exception());
      throw;
    }
  }

  void adopt(ncclComm_t communicator) { aborts_.adopt(communicator); }

  cuda::Device& device() { return device_; }
  NcclLaunches& launches() { return launches_; }

  /// The timekeeper calls this too, so it makes no call of CUDA or NCCL.
  void abort(const std::exception_ptr& cause) noexcept {
    job_.fail(cause);
    device_.fail(cause);
    if (monitor_ != nullptr) monitor_->abort(cause);  // before the peers see their links break
    aborts_.start();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds period{20};

  /// NCCL finishes a non-blocking call on a new thread, which may need the caller's core.
  static void give_way(Clock::duration waited) {
    if (waited < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  static ncclResult_t state_of(ncclComm_t communicator) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = ncclCommGetAsyncError(communicator, &state);
    return status == ncclSuccess ? state : status;
  }

  template <class What>
  void require_success(ncclResult_t status, const What& what) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    const std::string symptom =
        concat("rank ", rank_, ": NCCL failed in ", what, ": ", ncclGetErrorString(status), " (",
               ncclGetLastError(nullptr), ")");
    if (monitor_ != nullptr) monitor_->investigate(symptom);
    fail(symptom);
  }

  /// The observer keeps polling after a failure, so that the timekeeper sees whether the abort has
  /// freed the GPU.
  void observe(const std::stop_token& stop) {
    try {
      device_.make_current();
      const cuda::RelaxedCapture relaxed;  // the program may capture on any thread
      std::vector<ncclComm_t> communicators;
      for (; !stop.stop_requested(); std::this_thread::sleep_for(period)) {
        launches_.poll();
        inspect(communicators);
      }
    } catch (...) {
      abort(std::current_exception());
    }
    launches_.stop_following();
  }

  void inspect(std::vector<ncclComm_t>& communicators) {
    const std::unique_lock lock(inside_, period);
    if (!lock) return;
    try {
      aborts_.list(communicators);
      for (ncclComm_t communicator : communicators)
        require_success(state_of(communicator), "a collective");
    } catch (...) {
      abort(std::current_exception());
    }
  }

  void stop_observer() {
    const BlockingCall::Scope scope(call_, "its shutdown");
    observer_.request_stop();
    observer_.join();
  }

  void close(ncclComm_t communicator) {
    call(
        communicator, "its shutdown", [&] { return ncclCommFinalize(communicator); },
        [] { return true; });
    const BlockingCall::Scope scope(call_, "its shutdown");
    if (aborts_.disown(communicator)) ncclCommDestroy(communicator);
  }

  ThreadJob& job_;
  Monitor* monitor_;
  cuda::Device& device_;
  int rank_;
  std::timed_mutex inside_;  // NCCL
  BlockingCall call_;
  NcclLaunches launches_;
  NcclAborts aborts_;
  NcclTimekeeper timekeeper_;  // these two come last: their threads start at once
  std::jthread observer_;
};

}  // namespace zeropar::detail
