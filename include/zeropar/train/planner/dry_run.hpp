#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "zeropar/comm/rank.hpp"
#include "zeropar/core/host.hpp"
#include "zeropar/train/planner/matcher.hpp"

namespace zeropar {

/// Chooses which ranks a dry run executes, and which hardware it models.
struct DryRunOptions {
  enum class Ranks : std::uint8_t {
    stages,  // the first rank of each pipeline stage, which holds the most of any uneven split
    ends,    // the first rank of the first stage and of the last
    all,     // every rank, up to 4,096
  };

  Ranks ranks = Ranks::stages;
  /// Models the CPU back end, where offloading has no effect unless it is to a disk.
  bool on_cpu = false;
  /// The number of ranks that run concurrently. 0 means one per core.
  int threads = 0;
  /// The memory of the modelled GPU in bytes. It determines the chunk size of `head_loss`.
  double memory = detail::meta::Device::usual_gpu_bytes;
};

/// The result of `dry_run`.
struct DryRun {
  Mesh mesh;
  /// The ranks that were run, in ascending order.
  std::vector<RankRun> ranks;

  const RankRun& fullest() const {
    return *std::ranges::max_element(ranks, {}, [](const RankRun& run) { return run.peak.total; });
  }
};

namespace detail {

/// Calls `task(index)` on up to `threads` threads, and throws what the lowest index has thrown.
inline void run_tasks(std::size_t count, int threads,
                      const std::function<void(std::size_t)>& task) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = 0; (index = next++) < count;) {
      try {
        task(index);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::jthread> helpers(
      std::min(count, to_size(threads > 0 ? threads : available_cores())));
  for (std::size_t h = 1; h < helpers.size(); ++h) helpers[h] = std::jthread(work);
  work();
  helpers.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

inline std::vector<int> all_ranks_of(const Mesh& mesh) {
  std::vector<int> ranks(to_size(mesh.size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

inline std::vector<int> ranks_to_run(const Mesh& mesh, DryRunOptions::Ranks which) {
  constexpr int most = 4096;
  std::vector<int> ranks =
      which == DryRunOptions::Ranks::all ? all_ranks_of(mesh) : mesh.peers(0, {Axis::pp});
  require(std::ssize(ranks) <= most, "a dry run takes up to ", most, " ranks, not ", ranks.size());
  if (which == DryRunOptions::Ranks::ends && ranks.size() > 2) return {ranks.front(), ranks.back()};
  return ranks;
}

}  // namespace detail

/// Runs `body(rank)` as `launch` would, but on the `Meta` back end, which computes nothing and
/// reads every value as zero. Call `engine.step` twice to see everything that later steps do. Below
/// ZeRO stage 3, once is enough.
///
/// It rethrows the body's exceptions, and also throws if the collectives of the ranks that it ran
/// would mismatch or deadlock.
template <std::same_as<Meta> B = Meta>
DryRun dry_run(const Mesh& mesh, const DryRunOptions& options,
               const std::function<void(Rank<std::type_identity_t<B>>&)>& body) {
  mesh.validate();
  const std::vector<int> chosen = detail::ranks_to_run(mesh, options.ranks);
  const std::vector<int> leaders = mesh.peers(0, {Axis::pp});
  const auto gpu_bytes =
      options.on_cpu ? 0 : static_cast<Index>(std::clamp(options.memory, 1.0, 0x1p60));
  DryRun result{mesh, std::vector<RankRun>(chosen.size())};
  detail::run_tasks(chosen.size(), options.threads, [&](std::size_t place) {
    RankRun& run = result.ranks[place];
    run.rank = chosen[place];
    Meta::Device device({}, gpu_bytes, std::ranges::binary_search(leaders, run.rank));
    detail::meta::Recording& recording = device.recording();
    Rank<B> rank(
        mesh, device,
        std::make_unique<detail::Recorder>(*run.log, mesh, detail::all_ranks_of(mesh), run.rank));
    recording.memory = &rank.memory();
    body(rank);
    run.peak = rank.memory().peak();
    run.on_host = recording.on_host;
    run.on_disk = recording.on_disk;
    run.flops = recording.flops;
    run.upper_bound = recording.depends_on_data;
    run.step_launches = recording.step_launches;
    run.operations = std::move(recording.operations);
  });

  std::vector<const RankRun*> runs;
  runs.reserve(result.ranks.size());
  for (const RankRun& run : result.ranks) runs.push_back(&run);
  detail::Matcher::Clock timeless;
  detail::Matcher(runs, false, timeless).play();
  return result;
}

template <std::same_as<Meta> B = Meta>
DryRun dry_run(const Mesh& mesh, const std::function<void(Rank<std::type_identity_t<B>>&)>& body) {
  return dry_run<B>(mesh, {}, body);
}

}  // namespace zeropar
