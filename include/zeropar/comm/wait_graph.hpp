#pragma once

#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// The graph of which rank waits for which. A rank is in one operation at a time and needs all of
/// its peers in it. So a cycle is a deadlock, and a stall is the fault of a rank that waits for
/// nobody.
class WaitGraph {
 public:
  explicit WaitGraph(int ranks) : waiter_(to_size(ranks)) { reached_.reserve(to_size(ranks)); }

  /// The ranks that `start` waits for, directly or not, nearest first; itself too if it is in a
  /// cycle. `awaited(rank, visit)` visits the peers that a rank still needs. It allocates nothing.
  template <class Awaited>
  const std::vector<int>& explore(int start, const Awaited& awaited) {
    start_ = start;
    waiter_.assign(waiter_.size(), nobody);
    reached_.clear();
    for (std::size_t next = 0; next <= reached_.size(); ++next) {
      const int rank = next == 0 ? start : reached_[next - 1];
      awaited(rank, [&](int peer) {
        if (waiter_[to_size(peer)] != nobody) return;
        waiter_[to_size(peer)] = rank;
        reached_.push_back(peer);
      });
    }
    return reached_;
  }

  /// The waits that lead to `end`, one of the ranks explored. `operation(rank, peer)` names each.
  template <class Operation>
  std::string chain_to(int end, const Operation& operation) const {
    std::string text;
    do {
      const int rank = waiter_[to_size(end)];
      text = concat("rank ", rank, " waits in ", operation(rank, end), " for rank ", end,
                    text.empty() ? "" : "; ", text);
      end = rank;
    } while (end != start_);
    return text;
  }

 private:
  static constexpr int nobody = -1;

  int start_ = 0;
  std::vector<int> waiter_;  // through which each rank was reached
  std::vector<int> reached_;
};

// These error messages for mismatched ranks are shared by jobs of threads and of processes.

template <class First, class Second>
std::string disagreement(int a, const First& issued_by_a, int b, const Second& issued_by_b) {
  if (b < a) return disagreement(b, issued_by_b, a, issued_by_a);
  return concat("ranks disagree: rank ", a, " issued ", issued_by_a, ", but rank ", b, " issued ",
                issued_by_b);
}

inline std::string deadlock(const std::string& chain) {
  return "ranks wait for each other in different operations: " + chain;
}

inline std::string early_return(const std::string& chain, int rank) {
  return concat(chain, ", but rank ", rank,
                " has already returned; every rank must make that call");
}

inline std::string stall(const std::string& chain, int rank, Index milliseconds) {
  return concat(chain, ", but rank ", rank, " did not join it within ", milliseconds, " ms");
}

}  // namespace zeropar::detail
