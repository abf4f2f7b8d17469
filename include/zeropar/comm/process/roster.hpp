#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "zeropar/comm/deadline.hpp"
#include "zeropar/comm/process/place.hpp"
#include "zeropar/comm/process/post.hpp"
#include "zeropar/core/host.hpp"

namespace zeropar::detail {

/// What a process tells process 0 about itself.
struct Introduction {
  std::string host;
  std::vector<int> cores;  // that it may run on, ascending
  int quota;               // of cores, for all processes of its host
  std::string sole_gpu{};  // Neighbours with the same text cannot reach each other's GPUs.
};

/// Maps processes to ranks. Ranks are numbered host by host, however the launcher distributed the
/// processes, so that the mesh's innermost axis stays within a host.
struct Roster {
  struct Entry {
    int process, host;
    int local_ranks;
    int cores;  // its share of those it may run on, rounded down
    int local_rank = 0;
    bool hides_gpu = false;  // from another process of its host
  };

  std::vector<std::string> hosts;
  std::vector<Entry> ranks;

  static Roster of(const std::vector<Introduction>& processes) {
    Roster roster;
    std::map<std::string, std::vector<int>> residents;
    for (std::size_t p = 0; p < processes.size(); ++p) {
      std::vector<int>& neighbours = residents[processes[p].host];
      if (neighbours.empty()) roster.hosts.push_back(processes[p].host);
      neighbours.push_back(static_cast<int>(p));
    }
    for (std::size_t host = 0; host < roster.hosts.size(); ++host) {
      const std::vector<int>& local = residents[roster.hosts[host]];
      std::map<int, int> users;
      for (const int p : local) {
        for (const int core : processes[to_size(p)].cores) ++users[core];
      }
      for (int local_rank = 0; const int p : local) {
        const std::string& gpu = processes[to_size(p)].sole_gpu;
        const auto alike = [&](int other) { return processes[to_size(other)].sole_gpu == gpu; };
        double share = 1e-6;  // so that three thirds make one
        for (const int core : processes[to_size(p)].cores) share += 1.0 / users[core];
        const auto ranks = static_cast<int>(local.size());
        const int cores = std::min(static_cast<int>(share), processes[to_size(p)].quota / ranks);
        roster.ranks.push_back({p, static_cast<int>(host), ranks, cores, local_rank++,
                                !gpu.empty() && std::ranges::count_if(local, alike) > 1});
      }
    }
    return roster;
  }

  int size() const { return static_cast<int>(ranks.size()); }
  const Entry& operator[](int rank) const { return ranks[to_size(rank)]; }

  int rank_of(int process) const {
    return static_cast<int>(std::ranges::find(ranks, process, &Entry::process) - ranks.begin());
  }

  std::string whereabouts(int rank) const {
    return concat("process ", (*this)[rank].process, " on ", hosts[to_size((*this)[rank].host)]);
  }
};

/// Waits for the first message from `process`, and returns it.
inline Letter await_letter(Post& post, const ProcessPlace& place, int process,
                           std::chrono::milliseconds deadline) {
  for (Deadline limit(deadline);; std::this_thread::sleep_for(post.period() / 10)) {
    const auto sent = [&] { return std::ranges::find(post.inbox, process, &Post::Delivery::from); };
    if (sent() == post.inbox.end()) post.poll();
    if (const auto delivery = sent(); delivery != post.inbox.end()) {
      Letter letter = std::move(delivery->letter);
      post.inbox.erase(delivery);
      return letter;
    }
    require(!limit.expired(), "process ", place.process, " waited ", deadline.count(),
            " ms for process ", process, " to start the job");
  }
}

/// Builds the roster collectively. It also gives every process the `greeting` of process 0.
inline Roster draw_up_roster(Post& post, const ProcessPlace& place, std::string& greeting,
                             std::chrono::milliseconds deadline, const std::string& sole_gpu = "") {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const Introduction mine{host.data(), allowed_cores(), core_quota(), sole_gpu};
  if (place.process != 0) {
    post.send(0, Letter::of(mine.host, mine.cores, mine.quota, mine.sole_gpu));
    Letter answer = await_letter(post, place, 0, deadline);
    greeting = answer.get<std::string>();
    return {answer.get<std::vector<std::string>>(), answer.get<std::vector<Roster::Entry>>()};
  }
  std::vector<Introduction> all{mine};
  for (int process = 1; process < place.size; ++process) {
    Letter letter = await_letter(post, place, process, deadline);
    all.push_back({letter.get<std::string>(), letter.get<std::vector<int>>(), letter.get<int>(),
                   letter.get<std::string>()});
  }
  Roster roster = Roster::of(all);
  const Letter answer = Letter::of(greeting, roster.hosts, roster.ranks);
  for (int process = 1; process < place.size; ++process) post.send(process, answer);
  return roster;
}

}  // namespace zeropar::detail
