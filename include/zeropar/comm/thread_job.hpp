#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/comm/communicator.hpp"
#include "zeropar/comm/deadline.hpp"
#include "zeropar/comm/wait_graph.hpp"
#include "zeropar/core/host.hpp"

namespace zeropar::detail {

/// The state that the rank threads of one launch share: barriers that cannot hang, and the first
/// error.
class ThreadJob {
 public:
  struct Barrier {
    explicit Barrier(std::vector<int> job_ranks) : members(std::move(job_ranks)) {}

    std::vector<int> members;
    std::size_t arrived = 0;
    int first = 0;  // the rank that came first, whose calls the others must repeat
    std::atomic<std::uint64_t> openings = 0;
    std::condition_variable opened;
  };

  ThreadJob(int ranks, std::chrono::milliseconds deadline)
      : deadline_(deadline),
        polls_(ranks <= available_cores()),
        seats_(to_size(ranks)),
        waits_(ranks) {}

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

  /// Waits for all members to start the same collectives. Either all of them pass, or none does.
  void meet(Barrier& barrier, int member, std::span<const Collective> calls) {
    const int rank = barrier.members[to_size(member)];
    Lock lock(mutex_);
    if (barrier.arrived == 0) barrier.first = rank;
    sit(rank, barrier, calls);
    require_same_calls(rank, barrier.first);
    rethrow_locked();
    const std::uint64_t opening = barrier.openings;
    if (arrive(lock, barrier)) return;
    for (Deadline limit(deadline_); barrier.openings == opening;) {
      diagnose(rank, limit.expired());
      rethrow_locked();
      barrier.opened.wait_for(lock, std::min(deadline_, Deadline::tick));
    }
  }

  /// A barrier inside a collective that has started. It ignores failures: every member will come,
  /// and one that left early could free memory that its peers are still reading.
  void meet_again(Barrier& barrier) {
    Lock lock(mutex_);
    const std::uint64_t opening = barrier.openings;
    if (arrive(lock, barrier)) return;
    barrier.opened.wait(lock, [&] { return barrier.openings != opening; });
  }

  /// Matches sends and receives with those of their peers. It calls `serve(theirs)` once, without
  /// waiting: `theirs[i]` is the other half of `calls[i]` if the peer arrived first, and null
  /// otherwise. It returns when each call is matched and both ranks of the pair have run `serve`.
  template <class Serve>
  void pair_up(Barrier& group, int member, std::span<const Collective> calls, const Serve& serve) {
    const int rank = group.members[to_size(member)];
    Lock lock(mutex_);
    post(rank, group, calls);
    if (!error_) {
      lock.unlock();
      try {
        serve(std::span<const Collective* const>(seat(rank).theirs));
      } catch (...) {
        fail(std::current_exception());
      }
      lock.lock();
    }
    settle(lock, rank);
  }

  void fail(std::exception_ptr cause) {
    const std::lock_guard lock(mutex_);
    fail_locked(std::move(cause));
  }

  void mark_returned(int rank) {
    const std::lock_guard lock(mutex_);
    seat(rank).returned = true;
    wake_all();
  }

  /// A rank's thread has nothing left to do, not even to clean up.
  void mark_ended() {
    const std::lock_guard lock(mutex_);
    ++ended_;
    changed_.notify_all();
  }

  /// Waits until `ranks` threads have ended. After a failure it gives them one more deadline, and
  /// returns false if that passes.
  bool await_ends(int ranks) {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return error_ || ended_ == ranks; });
    for (Deadline limit(deadline_ + grace); ended_ < ranks;
         changed_.wait_for(lock, Deadline::tick)) {
      if (limit.expired()) return false;
    }
    return true;
  }

  /// Throws the first error of any rank, if there was one.
  void rethrow() {
    const std::lock_guard lock(mutex_);
    rethrow_locked();
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Extra time for a rank to unwind, and for NCCL's timekeeper to report first.
  static constexpr std::chrono::seconds grace{15};

  struct Transfer {
    int peer;                   // in the job
    Transfer* other = nullptr;  // once paired; it exists until the pair is settled
    bool served = false;
    bool settled = false;
  };

  /// The operation that one rank is waiting in. After a failure it is stale, and is not read.
  struct Seat {
    Seat() {
      transfers.reserve(64);
      theirs.reserve(64);
    }

    const Barrier* group = nullptr;  // null while it waits for nothing
    std::span<const Collective> calls;
    std::vector<Transfer> transfers;  // one for each call, or none in a collective
    std::vector<const Collective*> theirs;
    std::condition_variable settled;
    std::uint64_t last_seen = 0;
    bool returned = false;
  };

  Seat& seat(int rank) { return seats_[to_size(rank)]; }

  void sit(int rank, const Barrier& group, std::span<const Collective> calls) {
    rethrow_locked();
    Seat& mine = seat(rank);
    mine.group = &group;
    mine.calls = calls;
    mine.transfers.clear();
    mine.last_seen = ++clock_;
  }

  void require_same_calls(int rank, int first) {
    const std::span<const Collective> mine = seat(rank).calls;
    const std::span<const Collective> theirs = seat(first).calls;
    const auto [a, b] = std::mismatch(mine.begin(), mine.end(), theirs.begin(), theirs.end(), fits);
    if (a == mine.end() && b == theirs.end()) return;
    fail_locked(disagreement(rank, a == mine.end() ? "nothing more" : to_string(*a), first,
                             b == theirs.end() ? "nothing more" : to_string(*b)));
  }

  /// True once the barrier has opened; sleeping is left to the caller. Peers with a core each are
  /// usually microseconds apart, so it first polls. It never yields: beside a busy process, each
  /// yield would cost a whole time slice.
  bool arrive(Lock& lock, Barrier& barrier) {
    const std::uint64_t opening = barrier.openings;
    if (++barrier.arrived == barrier.members.size()) {
      barrier.arrived = 0;
      for (const int rank : barrier.members) seat(rank).group = nullptr;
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

  void post(int rank, const Barrier& group, std::span<const Collective> calls) {
    sit(rank, group, calls);
    Seat& mine = seat(rank);
    mine.theirs.assign(calls.size(), nullptr);
    for (const Collective& call : calls) {
      mine.transfers.push_back({group.members[to_size(call.peer)]});
    }
    for (std::size_t i = 0; i < calls.size() && !error_; ++i) find_other_half(rank, i);
    diagnose(rank, false);
  }

  void find_other_half(int rank, std::size_t i) {
    Seat& mine = seat(rank);
    const int peer = mine.transfers[i].peer;
    Seat& other = seat(peer);
    if (other.group != mine.group) return;
    for (std::size_t j = 0; j < other.transfers.size(); ++j) {
      Transfer& half = other.transfers[j];
      const Collective& call = other.calls[j];
      if (half.peer != rank || half.other != nullptr || call.kind == mine.calls[i].kind) continue;
      if (fits(mine.calls[i], call)) {
        half.other = &mine.transfers[i];
        mine.transfers[i].other = &half;
        mine.theirs[i] = &call;
      } else {
        fail_locked(disagreement(rank, mine.calls[i], peer, call));
      }
      return;
    }
  }

  /// Even after a failure, a rank must finish its matched transfers: the peer may be using its
  /// buffers.
  void settle(Lock& lock, int rank) {
    Seat& mine = seat(rank);
    for (Transfer& transfer : mine.transfers) {
      transfer.served = true;
      if (transfer.other == nullptr || !transfer.other->served) continue;
      transfer.settled = transfer.other->settled = true;
      seat(transfer.peer).settled.notify_one();
    }
    const auto open = [&](const Transfer& t) { return t.other == nullptr ? !error_ : !t.settled; };
    const auto any_open = [&] { return std::ranges::any_of(mine.transfers, open); };
    for (Deadline limit(deadline_); any_open();) {
      diagnose(rank, limit.expired());
      if (any_open()) mine.settled.wait_for(lock, std::min(deadline_, Deadline::tick));
    }
    mine.group = nullptr;
    rethrow_locked();
  }

  template <class Visit>
  void visit_awaited(int rank, const Visit& visit) {
    const Seat& waiter = seat(rank);
    if (waiter.group == nullptr) return;
    for (const Transfer& transfer : waiter.transfers) {
      if (transfer.other == nullptr) visit(transfer.peer);
    }
    if (!waiter.transfers.empty()) return;
    for (const int peer : waiter.group->members) {
      if (seat(peer).group != waiter.group || !seat(peer).transfers.empty()) visit(peer);
    }
  }

  const Collective& call_awaiting(int rank, int peer) {
    const Seat& waiter = seat(rank);
    for (std::size_t i = 0; i < waiter.transfers.size(); ++i) {
      const Transfer& transfer = waiter.transfers[i];
      if (transfer.peer == peer && transfer.other == nullptr) return waiter.calls[i];
    }
    return waiter.calls.front();
  }

  /// Fails the job if the wait of `rank` can never end, or has `expired`.
  void diagnose(int rank, bool expired) {
    if (error_) return;
    const auto chain_to = [&](int end) {
      return waits_.chain_to(end,
                             [&](int waiter, int peer) { return call_awaiting(waiter, peer); });
    };
    int longest_away = -1;
    const auto awaited = [&](int waiter, const auto& visit) { visit_awaited(waiter, visit); };
    for (const int peer : waits_.explore(rank, awaited)) {
      const Seat& other = seat(peer);
      if (peer == rank || other.returned) {
        fail_locked(peer == rank ? deadlock(chain_to(peer)) : early_return(chain_to(peer), peer));
        return;
      }
      if (other.group != nullptr) continue;
      if (longest_away < 0 || other.last_seen < seat(longest_away).last_seen) longest_away = peer;
    }
    if (expired && longest_away >= 0) {
      fail_locked(stall(chain_to(longest_away), longest_away, deadline_.count()));
    }
  }

  void fail_locked(const std::string& reason) {
    fail_locked(std::make_exception_ptr(Error("zeropar: " + reason)));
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
    for (Seat& each : seats_) each.settled.notify_all();
    changed_.notify_all();
  }

  std::chrono::milliseconds deadline_;
  bool polls_;
  std::mutex mutex_;
  std::condition_variable changed_;  // a rank has ended or failed
  int ended_ = 0;
  std::vector<Seat> seats_;
  std::uint64_t clock_ = 0;  // counts the meetings that ranks have come to
  WaitGraph waits_;
  std::map<std::pair<int, int>, std::shared_ptr<void>> groups_;
  std::vector<Barrier*> barriers_;
  std::exception_ptr error_;
};

/// Ends the process when a failed job has a thread that cannot be joined. No exception can then
/// reach the caller of `launch`, and exit handlers could hang too.
[[noreturn]] inline void end_failed_process(ThreadJob& job, const std::string& why) {
  static std::mutex first;
  const std::lock_guard lock(first);  // Only one of the process's threads reports.
  std::string cause = "an exception that is no std::exception";
  try {
    job.rethrow();
  } catch (const std::exception& error) {
    cause = error.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the text above stands for it
  }
  std::fputs(concat(cause, "\nzeropar: ", why, "\n").c_str(), stderr);
  if (ftrylockfile(stdout) == 0) std::fflush(stdout);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace zeropar::detail
