#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "zeropar/comm/process/journal.hpp"
#include "zeropar/comm/process/post.hpp"
#include "zeropar/comm/wait_graph.hpp"

namespace zeropar::detail {

/// Throws unless two ranks' calls match.
inline void require_same(int a, const Operation& of_a, int b, const Operation& of_b) {
  if (of_a.fingerprint == of_b.fingerprint) return;
  fail(disagreement(a, of_a, b, of_b), of_a.team == of_b.team ? "" : ", in different groups");
}

/// Detects mismatched calls for a transport that does not check them itself. Each rank reports its
/// collectives to the next member of the group, and its sends to their receiver. An operation is
/// sent in full once, and as a four-byte code after that.
class Audit {
 public:
  explicit Audit(int rank) : rank_(rank) {}

  void add(const Journal::Entry& entry) {
    const Team& team = *entry.team;
    const Operation& operation = entry.operation;
    if (operation.kind == Collective::Kind::send) return tell(entry.peer, operation);
    if (operation.kind == Collective::Kind::receive) return expect(entry.peer, operation);
    if (team.size() == 1) return;
    tell(team[(team.index + 1) % team.size()], operation);
    expect(team[(team.index + team.size() - 1) % team.size()], operation);
  }

  /// Calls `send(rank, letter)` with what has been added since the last time.
  template <class Send>
  void send_news(const Send& send) {
    for (auto& [rank, reader] : readers_) {
      if (!reader.news.exhausted()) send(rank, std::exchange(reader.news, {}));
    }
  }

  void read_news(int rank, Letter news) {
    std::vector<Operation>& known = vocabularies_[rank];
    while (!news.exhausted()) {
      const auto code = news.get<std::uint32_t>();
      if (code == spelled_out) {
        if (known.size() == vocabulary_size) known.clear();
        known.push_back(news.get<Operation>());
      }
      const Operation& operation = code == spelled_out ? known.back() : known.at(code);
      Channel& channel = channels_[key(rank, operation)];
      channel.theirs.push_back(operation);
      compare(rank, channel);
    }
  }

  /// Returns a checksum whose sum over all ranks is zero at the end, if all their calls matched.
  std::uint64_t balance() const {
    std::uint64_t sum = 0;
    for (const auto& [key, channel] : channels_) sum += channel.told - channel.expected;
    return sum;
  }

 private:
  static constexpr std::uint32_t vocabulary_size = 1 << 14;
  static constexpr std::uint32_t spelled_out = vocabulary_size;

  /// Identifies a sequence of calls that match in order: by peer, by team, and by whether they are
  /// transfers or collectives.
  using Key = std::tuple<int, std::uint64_t, bool>;

  struct Channel {
    std::deque<Operation> mine, theirs;    // not yet compared
    std::uint64_t told = 0, expected = 0;  // running hashes
  };

  struct Reader {
    std::map<std::uint64_t, std::uint32_t> codes;  // by fingerprint
    Letter news;
  };

  static Key key(int rank, const Operation& operation) {
    return {rank, operation.team, operation.call().is_transfer()};
  }

  void tell(int rank, const Operation& operation) {
    Channel& channel = channels_[key(rank, operation)];
    channel.told = fold(channel.told + to_size(rank_), operation.fingerprint);
    auto& [codes, news] = readers_[rank];
    if (const auto known = codes.find(operation.fingerprint); known != codes.end()) {
      return news.put(known->second);
    }
    if (codes.size() == vocabulary_size) codes.clear();
    codes.emplace(operation.fingerprint, static_cast<std::uint32_t>(codes.size()));
    news.put(spelled_out);
    news.put(operation);
  }

  void expect(int rank, const Operation& operation) {
    Channel& channel = channels_[key(rank, operation)];
    channel.expected = fold(channel.expected + to_size(rank), operation.fingerprint);
    channel.mine.push_back(operation);
    compare(rank, channel);
  }

  void compare(int rank, Channel& channel) const {
    if (channel.mine.empty() || channel.theirs.empty()) return;
    require_same(rank_, channel.mine.front(), rank, channel.theirs.front());
    channel.mine.pop_front();
    channel.theirs.pop_front();
  }

  int rank_;
  std::map<Key, Channel> channels_;
  std::map<int, Reader> readers_;
  std::map<int, std::vector<Operation>> vocabularies_;
};

}  // namespace zeropar::detail
