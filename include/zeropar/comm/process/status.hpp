#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "zeropar/comm/process/journal.hpp"
#include "zeropar/comm/process/post.hpp"

namespace zeropar::detail {

/// Operations that match in order: a team's collectives, or its transfers from one rank to another.
struct Sequence {
  std::uint64_t team;
  int from, to;

  auto operator<=>(const Sequence&) const = default;
};

/// How far one rank has come.
struct Status {
  /// An operation that cannot end until each of `peers` has reached it.
  struct Need {
    Operation operation;
    Sequence sequence;
    Index number;
    std::vector<int> peers;
  };

  bool returned = false;
  Index still_for = 0;                // milliseconds since it last began or ended a launch
  std::map<Sequence, Index> reached;  // counting the launch that it is in
  std::vector<Need> needs;            // of that launch

  bool has_reached(const Need& need) const {
    const auto known = reached.find(need.sequence);
    return known != reached.end() && known->second >= need.number;
  }

  void write(Letter& letter) const {
    letter.put(returned);
    letter.put(still_for);
    letter.put(reached.size());
    for (const auto& [sequence, count] : reached) {
      letter.put(sequence);
      letter.put(count);
    }
    for (const Need& need : needs) {
      letter.put(need.operation);
      letter.put(need.sequence);
      letter.put(need.number);
      letter.put(need.peers);
    }
  }

  /// Reads the rest of `letter`.
  static Status read(Letter& letter) {
    Status status{letter.get<bool>(), letter.get<Index>(), {}, {}};
    for (auto left = letter.get<std::size_t>(); left > 0; --left) {
      const auto sequence = letter.get<Sequence>();
      status.reached[sequence] = letter.get<Index>();
    }
    while (!letter.exhausted()) {
      status.needs.push_back({letter.get<Operation>(), letter.get<Sequence>(), letter.get<Index>(),
                              letter.get<std::vector<int>>()});
    }
    return status;
  }
};

/// Tracks which launch of its journal a rank is executing. On a GPU that may be far behind the last
/// one issued.
class Progress {
 public:
  explicit Progress(int rank) : rank_(rank) {}

  /// True if the rank has begun or ended a launch since the last call.
  bool advance(std::span<const Journal::Entry> issued, std::uint64_t finished) {
    ahead_.insert(ahead_.end(), issued.begin(), issued.end());
    bool moved = std::exchange(finished_, finished) != finished;
    if (moved) current_.clear();
    for (; !ahead_.empty() && ahead_.front().launch <= finished + 1; ahead_.pop_front()) {
      const Journal::Entry& entry = ahead_.front();
      const Index number = ++reached_[sequence_of(entry)];
      if (entry.launch > finished) current_.emplace_back(entry, number);
      moved = true;
    }
    if (moved) moved_at_ = Clock::now();
    return moved;
  }

  bool waiting() const { return !current_.empty(); }
  const Operation& operation() const { return current_.front().first.operation; }

  /// A graph holds thousands of operations, so only the first and last of each sequence are
  /// reported.
  Status status(bool returned) const {
    const auto still = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - moved_at_);
    Status status{returned, still.count(), reached_, {}};
    std::map<Sequence, int> seen;
    for (const auto& [entry, number] : current_) {
      const Sequence sequence = sequence_of(entry);
      if (seen[sequence]++ > 0 && number < reached_.at(sequence)) continue;
      status.needs.push_back({entry.operation, sequence, number,
                              entry.peer < 0 ? entry.team->members : std::vector{entry.peer}});
    }
    return status;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Sequence sequence_of(const Journal::Entry& entry) const {
    if (entry.peer < 0) return {entry.operation.team, -1, -1};
    const bool sends = entry.operation.kind == Collective::Kind::send;
    return {entry.operation.team, sends ? rank_ : entry.peer, sends ? entry.peer : rank_};
  }

  int rank_;
  std::uint64_t finished_ = 0;
  std::deque<Journal::Entry> ahead_;
  std::vector<std::pair<Journal::Entry, Index>> current_;  // with their numbers in sequence
  std::map<Sequence, Index> reached_;
  Clock::time_point moved_at_ = Clock::now();
};

}  // namespace zeropar::detail
