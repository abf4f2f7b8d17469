#pragma once

// What the job's devices have in common, so that all ranks take one layout.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "zeropar/comm/launch.hpp"

namespace train {

/// Each is the least of any rank.
struct Survey {
  zeropar::Index memory, ranks_per_host;
  zeropar::Index capability;  // 90 for sm_90, and 0 on the CPU
};

using Decision = std::function<std::string(const Survey&)>;

/// Starts the ranks once, as data-parallel ones. Every process gets what the first rank decides.
template <zeropar::Backend B>
std::string decide_on(int ranks, const zeropar::LaunchOptions& options, const Decision& decide) {
  using zeropar::Index;
  std::string decided;
  std::once_flag noted;
  zeropar::launch<B>({.dp = ranks}, options, [&](zeropar::Rank<B>& rank) {
    std::vector<Index> all;
    const auto least = [&](Index mine) {
      rank.gather_counts(rank.groups().replicas(), mine, all, "a survey of the devices");
      return std::ranges::min(all);
    };
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    const auto host = static_cast<Index>(zeropar::detail::hash_name(name.data()));
    least(host);
    const Index neighbours = std::ranges::count(all, host);
    Survey survey{least(rank.device().capacity()), least(neighbours), 0};
    if constexpr (!B::is_host) survey.capability = least(rank.device().capability());
    std::string text;
    rank.all_or_none("choosing a layout", [&] {
      if (rank.index() == 0) text = decide(survey);
    });
    text = rank.first_text(text, "the chosen layout");
    std::call_once(noted, [&] { decided = text; });
  });
  return decided;
}

}  // namespace train
