#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/comm/process/roster.hpp"
#include "zeropar/comm/process/status.hpp"
#include "zeropar/comm/wait_graph.hpp"

namespace zeropar::detail {

/// Collects the statuses that one process has received, and diagnoses hangs from them.
class Census {
 public:
  explicit Census(const Roster& roster) : roster_(roster), waits_(roster.size()) {}

  void add(int rank, Status status) {
    if (!status.needs.empty()) unexamined_.insert(rank);
    if (status.returned) {
      for (const auto& [other, known] : statuses_) {
        if (!known.needs.empty()) unexamined_.insert(other);
      }
    }
    statuses_[rank] = std::move(status);
  }

  bool complete() const { return std::ssize(statuses_) == roster_.size(); }

  /// Throws if a rank waits in a cycle, or for one that has returned. Both follow from the order of
  /// each rank's calls alone, so old statuses cannot mislead. A call examines only a few ranks.
  void require_no_deadlock() {
    for (int left = 16; left > 0 && !unexamined_.empty(); --left) {
      const int rank = unexamined_.extract(unexamined_.begin()).value();
      for (const int peer : explore(rank)) {
        if (peer == rank) fail(deadlock(chain_to(peer)));
        if (heard(peer) && statuses_.at(peer).returned && first_need(rank, peer) != nullptr) {
          fail(early_return(chain_to(peer), peer));
        }
      }
    }
  }

  // The remaining members evaluate the answers to a liveness check.

  /// Names a rank that has not answered, if there is one.
  std::optional<std::string> silence() const {
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (!heard(rank)) return silence_of(rank);
    }
    return std::nullopt;
  }

  /// Explains why `rank` has waited so long, if another rank is the cause.
  std::optional<std::string> culprit(int rank, Index milliseconds) {
    const std::vector<int>& awaited = explore(rank);
    for (const int peer : awaited) {
      if (!heard(peer)) return concat(chain_to(peer), ", but ", silence_of(peer));
    }
    int stalled = -1;
    for (const int peer : awaited) {
      const Status& status = statuses_.at(peer);
      if (peer == rank) return deadlock(chain_to(peer));
      if (status.returned) return early_return(chain_to(peer), peer);
      if (!status.needs.empty()) continue;
      if (stalled < 0 || status.still_for > statuses_.at(stalled).still_for) stalled = peer;
    }
    if (stalled < 0) return std::nullopt;
    return stall(chain_to(stalled), stalled, milliseconds);
  }

 private:
  bool heard(int rank) const { return statuses_.contains(rank); }

  bool lags(int rank, const Status::Need& need) const {
    return !heard(rank) || !statuses_.at(rank).has_reached(need);
  }

  std::string silence_of(int rank) const {
    return concat("rank ", rank, " (", roster_.whereabouts(rank),
                  ") does not answer; it has died, is stopped or is cut off");
  }

  const std::vector<int>& explore(int start) {
    // All ranks in one collective wait for the same peers, which keeps this linear in the job.
    std::set<std::pair<Sequence, Index>> followed;
    return waits_.explore(start, [&](int rank, const auto& visit) {
      if (!heard(rank)) return;
      for (const Status::Need& need : statuses_.at(rank).needs) {
        if (need.sequence.from < 0 && !followed.emplace(need.sequence, need.number).second)
          continue;
        for (const int peer : need.peers) {
          if (lags(peer, need)) visit(peer);
        }
      }
    });
  }

  const Status::Need* first_need(int rank, int peer) const {
    for (const Status::Need& need : statuses_.at(rank).needs) {
      if (lags(peer, need) && std::ranges::binary_search(need.peers, peer)) return &need;
    }
    return nullptr;
  }

  std::string chain_to(int end) const {
    return waits_.chain_to(end,
                           [&](int rank, int peer) { return first_need(rank, peer)->operation; });
  }

  const Roster& roster_;
  WaitGraph waits_;
  std::map<int, Status> statuses_;
  std::set<int> unexamined_;
};

}  // namespace zeropar::detail
