#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/comm/communicator.hpp"
#include "zeropar/comm/deadline.hpp"
#include "zeropar/core/host.hpp"

namespace zeropar::detail {

/// What the rank threads of one launch share: barriers that cannot hang, and the first error.
class ThreadJob {
 public:
  struct Barrier {
    explicit Barrier(std::vector<int> job_ranks)
        : members(std::move(job_ranks)), present(members.size()) {}

    std::vector<int> members;
    std::vector<char> present;
    std::size_t arrived = 0;
    std::atomic<std::uint64_t> openings = 0;
    std::condition_variable opened;
  };

  ThreadJob(int ranks, std::chrono::milliseconds deadline)
      : deadline_(deadline), polls_(ranks <= available_cores()), returned_(to_size(ranks)) {}

  /// The one `State` of the group with this key. It lasts as long as the job, and has a `barrier`.
  template <class State>
  State& group(std::pair<int, int> key, const std::vector<int>& members) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<void>& state = groups_[key];
    if (!state) {
      const auto created = std::make_shared<State>(members);
      barriers_.push_back(&created->barrier);
      state = created;
    }
    return *static_cast<State*>(state.get());
  }

  /// Waits for all members to start a collective. Either all of them pass, or none does: those that
  /// are waiting throw if the job fails, a member has returned, or the deadline expires.
  void meet(Barrier& barrier, int member, const Collective& call) {
    std::unique_lock lock(mutex_);
    rethrow_locked();
    const std::uint64_t opening = barrier.openings;
    if (arrive(lock, barrier, member)) return;
    Deadline limit(deadline_);
    while (barrier.openings == opening) {
      rethrow_locked();
      const bool expired = limit.expired();
      for (std::size_t m = 0; m < barrier.members.size(); ++m) {
        const int peer = barrier.members[m];
        const bool returned = returned_[to_size(peer)] != 0;
        if (barrier.present[m] != 0 || (!returned && !expired)) continue;
        const std::string reason =
            returned ? "has already returned"
                     : concat("did not join it within ", deadline_.count(), " ms");
        fail_locked(std::make_exception_ptr(
            Error(concat("zeropar: rank ", barrier.members[to_size(member)], " waits in ", call,
                         ", but rank ", peer, " ", reason))));
        rethrow_locked();
      }
      barrier.opened.wait_for(lock, std::min(deadline_, Deadline::tick));
    }
  }

  /// A barrier inside a collective that has started. It ignores failures: every member will come,
  /// and one that left early could free memory that its peers are still reading.
  void meet_again(Barrier& barrier, int member) {
    std::unique_lock lock(mutex_);
    const std::uint64_t opening = barrier.openings;
    if (arrive(lock, barrier, member)) return;
    barrier.opened.wait(lock, [&] { return barrier.openings != opening; });
  }

  void fail(std::exception_ptr cause) {
    const std::lock_guard lock(mutex_);
    fail_locked(std::move(cause));
  }

  void mark_returned(int rank) {
    const std::lock_guard lock(mutex_);
    returned_[to_size(rank)] = 1;
    wake_all();
  }

  /// Throws the first error of any rank, if there was one.
  void rethrow() {
    const std::lock_guard lock(mutex_);
    rethrow_locked();
  }

 private:
  /// True once the barrier has opened; sleeping is left to the caller. Peers with a core each are
  /// usually microseconds apart, so it first polls. It never yields: beside a busy process, each
  /// yield would cost a whole time slice.
  bool arrive(std::unique_lock<std::mutex>& lock, Barrier& barrier, int member) const {
    const std::uint64_t opening = barrier.openings;
    barrier.present[to_size(member)] = 1;
    if (++barrier.arrived == barrier.members.size()) {
      barrier.arrived = 0;
      barrier.present.assign(barrier.present.size(), 0);
      ++barrier.openings;
      barrier.opened.notify_all();
      return true;
    }
    if (!polls_) return false;
    lock.unlock();
    const auto limit = std::chrono::steady_clock::now() + std::chrono::microseconds(30);
    while (std::chrono::steady_clock::now() < limit) {
      if (barrier.openings != opening) return true;
    }
    lock.lock();
    return false;
  }

  void fail_locked(std::exception_ptr cause) {
    if (!error_) error_ = std::move(cause);
    wake_all();
  }

  void rethrow_locked() const {
    if (error_) std::rethrow_exception(error_);
  }

  void wake_all() {
    for (Barrier* barrier : barriers_) barrier->opened.notify_all();
  }

  std::chrono::milliseconds deadline_;
  bool polls_;
  std::mutex mutex_;
  std::vector<char> returned_;
  std::map<std::pair<int, int>, std::shared_ptr<void>> groups_;
  std::vector<Barrier*> barriers_;
  std::exception_ptr error_;
};

}  // namespace zeropar::detail
