#pragma once

// What real ranks hold and send, against what a dry run says of them.

#include "support/runs.hpp"
#include "zeropar/train/planner/dry_run.hpp"

namespace test {

struct Observed {
  zp::MemoryUsage peak;
  std::vector<std::string> launches;  // of the last step
};

inline std::string describe(const std::vector<int>& members,
                            std::span<const zp::Collective> calls) {
  std::string text;
  for (const int member : members) text += concat(member, " ");
  for (const zp::Collective& call : calls) text += concat(call, " with ", call.peer, "; ");
  return text;
}

/// `before_last()` is called before the last step.
template <class Model, class Precision, class B, class Config>
void take_steps(zp::Rank<B>& rank, const Layout& layout, const Config& config, int steps,
                const std::function<void()>& before_last,
                const zp::AnyOptimizer& optimizer = zp::AdamW{}) {
  auto engine = zp::parallelize<AnyLayout<Precision>, Model>(rank, optimizer,
                                                             layout.engine_options(), config);
  const std::vector<Text> batches =
      text_batches({Index{layout.micro_batches} + 1, 8}, config.vocabulary, 3);
  for (int step = 0; step < steps; ++step) {
    if (step == steps - 1) before_last();
    engine.step(batches[zp::detail::to_size(step)], text_loss);
  }
}

/// Three real steps on each rank.
template <class Model, class Precision, class B, class Config>
std::vector<Observed> observe(const Layout& layout, const Config& config) {
  std::vector<Observed> all(zp::detail::to_size(layout.mesh.size()));
  zp::launch<B>(layout.mesh, layout.launch, [&](zp::Rank<B>& rank) {
    Observed& own = all[zp::detail::to_size(rank.index())];
    take_steps<Model, Precision>(rank, layout, config, 3, [&] {
      rank.observe_collectives([&](const zp::Group& group, auto calls, auto&) {
        own.launches.push_back(describe(group.members, calls));
      });
    });
    own.peak = rank.memory().peak();
  });
  return all;
}

/// As few steps as a dry run needs.
template <class Model, class Precision, class Config>
zp::DryRun predict(const Layout& layout, const Config& config, bool on_cpu) {
  return zp::dry_run(
      layout.mesh, {zp::DryRunOptions::Ranks::all, on_cpu}, [&](zp::Rank<zp::Meta>& rank) {
        take_steps<Model, Precision>(rank, layout, config, layout.stage == 3 ? 2 : 1, [] {});
      });
}

inline void check_predicted(const zp::DryRun& run, const std::vector<Observed>& real) {
  REQUIRE(run.ranks.size() == real.size());
  for (const zp::RankRun& rank : run.ranks) {
    CAPTURE(rank.rank);
    const Observed& observed = real[zp::detail::to_size(rank.rank)];
    CHECK(to_string(rank.peak) == to_string(observed.peak));
    CHECK(rank.peak.total == observed.peak.total);
    std::vector<std::string> launches;
    for (const zp::RecordedLaunch* launch : rank.launches())
      launches.push_back(describe(*launch->members, launch->calls));
    CHECK(launches == observed.launches);
    CHECK(!rank.upper_bound);
  }
}

}  // namespace test
