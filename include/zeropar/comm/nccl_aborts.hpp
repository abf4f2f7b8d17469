#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "zeropar/backend/cuda/device.hpp"

namespace zeropar::detail {

/// Holds one rank's NCCL communicators, each with a thread that stands ready to abort it.
///
/// Each has its own thread because an abort can wait for the kernels of another communicator, and
/// for graphs that the rank has yet to destroy. The threads select the GPU in advance: NCCL would
/// otherwise open a context on GPU 0, and during a hang `cudaSetDevice` may block too.
class NcclAborts {
 public:
  /// Other threads hold `inside` while they are in NCCL. `on_failure` runs beside the aborts.
  NcclAborts(const cuda::Device& device, std::timed_mutex& inside, std::function<void()> on_failure)
      : device_(device), inside_(inside) {
    if (on_failure) add(nullptr, std::move(on_failure));
  }

  void adopt(ncclComm_t communicator) {
    if (communicator != nullptr) add(communicator, [communicator] { ncclCommAbort(communicator); });
  }

  /// Fills `all` with the communicators, oldest first. There are none once the aborts have started.
  void list(std::vector<ncclComm_t>& all) const {
    all.clear();
    const std::lock_guard lock(mutex_);
    for (const Standby& standby : standbys_) {
      if (!started_ && standby.communicator != nullptr) all.push_back(standby.communicator);
    }
  }

  /// Hands a communicator back to be destroyed. Returns false if it is being aborted instead.
  bool disown(ncclComm_t communicator) {
    std::list<Standby> ending;
    const std::lock_guard lock(mutex_);  // released before the thread is joined
    if (started_) return false;
    ending.splice(ending.end(), standbys_,
                  std::ranges::find(standbys_, communicator, &Standby::communicator));
    return true;
  }

  /// Starts every abort, also those of communicators adopted later. It does not wait for them.
  void start() noexcept {
    const std::lock_guard lock(mutex_);
    started_ = true;
    for (Standby& standby : standbys_) standby.decide(true);
  }

  bool running() const { return running_ > 0; }

  /// Waits for the aborts if they have started, and otherwise dismisses their threads.
  void finish() {
    std::list<Standby> ending;
    const std::lock_guard lock(mutex_);  // released before the threads are joined
    ending.swap(standbys_);
  }

 private:
  struct Standby {
    explicit Standby(ncclComm_t target) : communicator(target) {}
    Standby(const Standby&) = delete;
    Standby& operator=(const Standby&) = delete;
    ~Standby() { decide(false); }

    void decide(bool aborts) {
      if (!std::exchange(decided, true)) decision.set_value(aborts);
    }

    ncclComm_t communicator;
    std::promise<bool> decision;
    bool decided = false;
    std::jthread thread;
  };

  void add(ncclComm_t communicator, std::function<void()> abort) {
    std::list<Standby> added;
    Standby& standby = added.emplace_back(communicator);
    std::promise<void> selected;
    const std::future<void> ready = selected.get_future();
    standby.thread = std::jthread([this, abort = std::move(abort), selected = std::move(selected),
                                   decision = standby.decision.get_future()]() mutable {
      cudaSetDevice(device_.ordinal());  // if that fails, the abort must still be tried
      selected.set_value();
      if (decision.get()) run(abort);
    });
    ready.wait();
    const std::lock_guard lock(mutex_);
    if (started_) standby.decide(true);
    standbys_.splice(standbys_.end(), added);
  }

  void run(const std::function<void()>& abort) {
    ++running_;
    // A thread that is in NCCL gets a moment to leave. If it is stuck, only the abort can free it.
    if (inside_.try_lock_for(std::chrono::seconds(2))) inside_.unlock();
    abort();
    --running_;
  }

  const cuda::Device& device_;
  std::timed_mutex& inside_;
  std::atomic<int> running_ = 0;
  mutable std::mutex mutex_;  // never held across a call of CUDA or NCCL
  bool started_ = false;
  std::list<Standby> standbys_;
};

}  // namespace zeropar::detail
