#pragma once

// Jobs that go right or wrong on purpose, for any back end. programs/processes_test.sh starts them.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "comm/definitions.hpp"
#include "zeropar/comm/launch.hpp"

namespace test {

template <class B>
using Cases = std::map<std::string, std::function<void(zp::Rank<B>&)>>;

/// One call on the dp axis or another, from its issue to its end.
template <class B>
void issue(zp::Rank<B>& rank, zp::Collective call, zp::Axis axis = zp::Axis::dp) {
  const Values<B, float> from(rank, 64, [](Index) { return 1.0F; });
  const Values<B, float> to(rank, 64, [](Index) { return 0.0F; });
  call.from = from.at(0);
  call.to = to.at(0);
  rank.communicate(axis, call);
  rank.synchronize();
}

inline zp::Collective gather(const char* subject, Index count = 4) {
  return {.kind = Kind::all_gather, .count = count, .subject = subject};
}

inline zp::Collective message(Kind kind, int peer, const char* subject = "apples") {
  return {.kind = kind, .count = 4, .subject = subject, .peer = peer};
}

/// The script writes a file when a process has ended.
inline void await_end_of(int process) {
  while (access(zp::detail::concat("status.", process).c_str(), F_OK) != 0) usleep(10000);
}

/// Rank 1 is the one that misbehaves.
template <class B>
Cases<B> common_cases() {
  using Rank = zp::Rank<B>;
  const auto instead_of_gathering = [](void (*mischief)()) {
    return [mischief](Rank& rank) {
      issue(rank, gather("layer 0"));
      if (rank.index() == 1) return mischief();
      issue(rank, gather("layer 1"));
    };
  };
  // Rank 0 hears from rank 2, which first hears from rank 1.
  const auto at_the_end_of_a_chain = [](void (*mischief)()) {
    return [mischief](Rank& rank) {
      issue(rank, gather("layer 0"));
      if (rank.index() == 0) issue(rank, message(Kind::receive, 2));
      if (rank.index() == 1) mischief();
      if (rank.index() == 2) issue(rank, message(Kind::receive, 1, "pears"));
    };
  };
  return {
      {"definitions",
       [](Rank& rank) {
         check_definitions<float>(rank, {0, 37});
         check_definitions<zp::BFloat16>(rank, {5});
       }},
      {"hosts",
       [](Rank& rank) {
         std::array<char, 256> host{};
         gethostname(host.data(), host.size() - 1);
         std::printf("rank %d on %s: %s\n", rank.index(), host.data(),
                     rank.device().describe().c_str());
       }},
      {"transport", [](Rank& rank) { std::printf("%s\n", rank.describe_transport().c_str()); }},
      {"works_on_alone", [](Rank& rank) { sleep(rank.index() == 1 ? 4 : 0); }},
      {"throws", instead_of_gathering([] { throw std::runtime_error("planted"); })},
      {"returns", instead_of_gathering([] {})},
      {"dies", instead_of_gathering([] { std::raise(SIGKILL); })},
      {"stops", at_the_end_of_a_chain([] { std::raise(SIGSTOP); })},
      {"stalls", at_the_end_of_a_chain([] { await_end_of(0); })},
      {"gathers_another_layer",
       [](Rank& rank) {
         for (int layer = 0; layer < 20; ++layer) {
           const int mine = rank.index() == 1 && layer >= 17 ? layer + 1 : layer;
           issue(rank, gather(zp::detail::concat("layer ", mine).c_str()));
         }
       }},
      {"sends_something_else",
       [](Rank& rank) {
         if (rank.index() == 0) issue(rank, message(Kind::receive, 1));
         if (rank.index() == 1) issue(rank, message(Kind::send, 0, "pears"));
       }},
      {"has_another_mesh", [](Rank&) {}},
  };
}

/// PROGRAM CASE DP TP DEADLINE_SECONDS [RENDEZVOUS | shared]
template <class B>
int run_case(Cases<B> cases, const std::vector<std::string>& arguments) {
  cases.merge(common_cases<B>());
  try {
    const std::string& name = arguments.at(1);
    zp::Mesh mesh{.dp = std::stoi(arguments.at(2)), .tp = std::stoi(arguments.at(3))};
    zp::LaunchOptions options;
    if (arguments.size() > 5) options.share_device = arguments[5] == "shared";
    if (arguments.size() > 5 && !options.share_device) options.rendezvous = arguments[5];

    // A first launch keeps the processes' start out of a short deadline.
    bool is_rank_1 = false;
    zp::launch<B>(mesh, options, [&](zp::Rank<B>& rank) {
      if (rank.index() == 1) is_rank_1 = true;
    });
    if (name == "has_another_mesh" && is_rank_1) std::swap(mesh.dp, mesh.tp);
    options.deadline = std::chrono::seconds(std::stoi(arguments.at(4)));
    zp::launch<B>(mesh, options, cases.at(name));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace test
