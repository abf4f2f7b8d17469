#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <mutex>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/comm/communicator.hpp"
#include "zeropar/core/philox.hpp"

namespace zeropar::detail {

inline std::uint64_t fold(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 29);
}

/// The ranks of one communicator.
struct Team {
  std::uint64_t id;          // the same on all of them
  std::vector<int> members;  // ranks of the job
  int index;                 // of this rank among them
  std::uint64_t splits = 0;

  int size() const { return static_cast<int>(members.size()); }
  int operator[](int member) const { return members[to_size(member)]; }
};

/// A call without its pointers, which another process can compare with its own and print.
struct Operation {
  static Operation of(const Team& team, const Collective& call) {
    const std::string_view subject(call.subject);
    const auto kind = call.is_transfer() ? Collective::Kind::send : call.kind;
    std::uint64_t hash = fold(hash_name(subject), to_size(call.count));
    hash = fold(fold(hash, static_cast<unsigned>(kind)), static_cast<unsigned>(call.dtype));
    Operation operation{team.id, fold(hash, team.id), call.count, call.kind, call.dtype, {}};
    subject.copy(operation.subject.data(), operation.subject.size() - 1);
    return operation;
  }

  Collective call() const { return {kind, nullptr, nullptr, count, dtype, subject.data()}; }
  friend std::string to_string(const Operation& operation) { return to_string(operation.call()); }

  std::uint64_t team;
  std::uint64_t fingerprint;  // equal for the parts of one operation
  Index count;
  Collective::Kind kind;
  DType dtype;
  std::array<char, 102> subject;  // its beginning; the fingerprint covers all of it
};

/// Logs the launches that one rank has issued and finished. The rank's threads write it, without
/// allocating once it is warm, and the monitor's thread drains it.
class Journal {
 public:
  struct Entry {
    Entry(const Team& among, const Collective& call)
        : operation(Operation::of(among, call)),
          team(&among),
          peer(call.is_transfer() ? among[call.peer] : -1) {}

    Operation operation;
    const Team* team;
    int peer;                  // of a transfer, in the job
    std::uint64_t launch = 0;  // counted from 1
  };

  static constexpr std::size_t usual_entries = 4096;

  Journal(int rank, int size) {
    std::vector<int> everyone(to_size(size));
    std::iota(everyone.begin(), everyone.end(), 0);
    teams_.push_back({0, std::move(everyone), rank});
    entries_.reserve(usual_entries);
  }

  Team& everyone() { return teams_.front(); }

  /// All of `parent` call this, each with the members of its own part.
  Team& split(Team& parent, std::span<const int> members) {
    ++parent.splits;
    if (members.size() == parent.members.size()) return parent;
    Team team{fold(parent.id + 1, parent.splits), {}, 0};
    for (const int member : members) {
      if (member == parent.index) team.index = team.size();
      team.members.push_back(parent[member]);
      team.id = fold(team.id, to_size(member));
    }
    return teams_.emplace_back(std::move(team));
  }

  /// Returns the launch's number.
  std::uint64_t issue(const Team& team, std::span<const Collective> calls) {
    const std::lock_guard lock(mutex_);
    ++issued_;
    for (const Collective& call : calls) entries_.emplace_back(team, call).launch = issued_;
    return issued_;
  }

  /// A replayed graph, as one launch.
  std::uint64_t issue(std::span<const Entry> recorded) {
    const std::lock_guard lock(mutex_);
    ++issued_;
    for (const Entry& entry : recorded) entries_.emplace_back(entry).launch = issued_;
    return issued_;
  }

  /// That launch has ended, and so have all before it.
  void finish(std::uint64_t launch) {
    const std::lock_guard lock(mutex_);
    finished_ = std::max(finished_, std::min(launch, issued_));
  }

  /// Exchanges `entries` for the new ones, and returns the last launch that has ended.
  std::uint64_t take(std::vector<Entry>& entries) {
    entries.clear();
    const std::lock_guard lock(mutex_);
    entries.reserve(entries_.capacity());
    entries_.swap(entries);
    return finished_;
  }

 private:
  std::deque<Team> teams_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::uint64_t issued_ = 0;
  std::uint64_t finished_ = 0;
};

}  // namespace zeropar::detail
