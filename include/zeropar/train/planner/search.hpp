#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/engine/options.hpp"
#include "zeropar/train/planner/estimate.hpp"

namespace zeropar {

/// One parallel layout of a job. Each dp rank's batch has `micro_batch * micro_batches` rows.
struct LayoutChoice {
  Mesh mesh{};
  int zero_stage = 0;
  Index micro_batch = 1;
  int micro_batches = 1;
  Region recompute = Region::none;
  ScheduleKind schedule = ScheduleKind::one_f_one_b;

  /// Returns `options` with this layout filled in. Use it with a policy that has `Zero<dynamic>`
  /// and `Accumulate<dynamic>`.
  EngineOptions applied_to(EngineOptions options) const {
    options.zero_stage = zero_stage;
    options.micro_batches = micro_batches;
    options.recompute.region = recompute;
    options.pipeline.schedule = schedule;
    return options;
  }
};

/// Describes the job for which `search_layouts` looks for a layout.
struct SearchOptions {
  int ranks = 1;
  Index global_batch = 1;
  Hardware hardware{};
  /// The number of layouts to return.
  int top = 5;
  /// The model's number of experts, which ep must divide. Use 1 for a dense model.
  Index experts = 1;
  // Set any of these to fix it, and exclude it from the search.
  std::optional<int> zero_stage{};
  std::optional<Index> micro_batch{};
  std::optional<Region> recompute{};
  std::optional<ScheduleKind> schedule{};
};

/// A layout with the memory and step time that its dry run gave.
struct RatedLayout {
  LayoutChoice choice;
  MemoryUsage peak;  // of the fullest rank
  double seconds;    // estimated
};

/// The result of `search_layouts`. `sampled` is the number of layouts that it considered.
struct SearchResult {
  /// The layouts that fit in memory, fastest first. Each was rated by a dry run of a full step.
  std::vector<RatedLayout> fitting;
  /// If no layout fits, this is the one that needs the least memory.
  std::optional<RatedLayout> nearest;
  Index sampled = 0;
};

/// Your function that builds the engine for a layout and runs its steps, like the body of
/// `dry_run`.
using LayoutRunner = std::function<void(Rank<Meta>&, const LayoutChoice&)>;

namespace detail {

/// Rates every layout roughly, with two micro-batches on two ranks, and then runs the best in full.
template <std::same_as<Meta> B>
class LayoutSearch {
 public:
  LayoutSearch(const SearchOptions& options, const LayoutRunner& runner)
      : o_(options), runner_(runner) {
    Mesh{.dp = o_.ranks}.validate();
    require(o_.global_batch >= 1 && o_.global_batch <= Index{1} << 30 && o_.top >= 1 &&
                o_.micro_batch.value_or(1) >= 1,
            "a search needs a global batch from 1 to 2^30, and a positive top and micro-batch");
  }

  SearchResult run() const {
    const std::vector<Mesh> all = meshes();
    std::vector<Samples> by_mesh(all.size());
    run_tasks(all.size(), 0, [&](std::size_t m) { by_mesh[m] = sample(all[m]); });
    std::vector<RatedLayout> samples;
    for (const Samples& some : by_mesh) std::ranges::copy(some.rated, std::back_inserter(samples));
    std::string refusal;
    for (const Samples& some : by_mesh) refusal = refusal.empty() ? some.refusal : refusal;

    // Samples are rough, so more are run whole than are listed. If none of the fast ones fits, the
    // small ones get their turn.
    SearchResult result{{}, {}, std::ssize(samples)};
    std::ranges::sort(samples, {},
                      [&](const RatedLayout& r) { return std::pair(!fits(r), r.seconds); });
    auto next = samples.begin();
    for (int runs = 0; next != samples.end() && fits(*next) && runs < (2 * o_.top) + 20 &&
                       std::ssize(result.fitting) < o_.top + 10;
         ++runs)
      run_whole(next++->choice, result, refusal);
    std::ranges::sort(next, samples.end(), {}, [](const RatedLayout& r) { return r.peak.total; });
    const auto wanted = [&](int runs) {
      return runs < (result.nearest || !result.fitting.empty() ? 8 : 64) &&
             std::ssize(result.fitting) < o_.top;
    };
    for (int runs = 0; next != samples.end() && wanted(runs); ++runs)
      run_whole(next++->choice, result, refusal);

    require(result.nearest || !result.fitting.empty(), "no layout of ", o_.ranks,
            " ranks takes a global batch of ", o_.global_batch,
            refusal.empty() ? " as up to 65536 equal micro-batches per rank"
                            : "; one was refused because " + refusal);
    std::ranges::sort(result.fitting, {}, &RatedLayout::seconds);
    result.fitting.resize(std::min(result.fitting.size(), to_size(o_.top)));
    if (!result.fitting.empty()) result.nearest.reset();
    return result;
  }

 private:
  struct Samples {
    std::vector<RatedLayout> rated;
    std::string refusal;
  };

  bool fits(const RatedLayout& rated) const {
    return static_cast<double>(rated.peak.total) <= o_.hardware.memory;
  }

  static std::string cause_of(const Error& error) {
    constexpr std::string_view prefix = "zeropar: ";
    const std::string_view text = error.what();
    return std::string(text.substr(text.starts_with(prefix) ? prefix.size() : 0));
  }

  static std::vector<int> divisors(Index total, int most) {
    std::vector<int> found;
    for (int d = 1; d <= most; ++d) {
      if (total % d == 0) found.push_back(d);
    }
    return found;
  }

  std::vector<Mesh> meshes() const {
    std::vector<Mesh> all;
    for (const int tp : divisors(o_.ranks, std::min(o_.hardware.ranks_per_host, 16))) {
      for (const int cp : divisors(o_.ranks / tp, 16)) {
        for (const int pp : divisors(o_.ranks / tp / cp, 64)) {
          const int dp = o_.ranks / tp / cp / pp;
          if (o_.global_batch % dp != 0) continue;
          for (const int ep : divisors(std::gcd(Index{dp}, o_.experts), 64))
            all.push_back({dp, tp, pp, cp, ep});
        }
      }
    }
    return all;
  }

  template <class T>
  static std::vector<T> choices(const std::optional<T>& fixed, const std::vector<T>& all) {
    return fixed ? std::vector{*fixed} : all;
  }

  /// It stops along each direction in which memory only grows.
  Samples sample(const Mesh& mesh) const {
    Samples samples;
    const Index rows = o_.global_batch / mesh.dp;
    const auto stages =
        choices(o_.zero_stage, mesh.dp * mesh.cp > 1 ? std::vector{3, 2, 1, 0} : std::vector{1});
    for (const Region recompute : choices(o_.recompute, {Region::none, Region::full})) {
      bool roomy = false;
      for (const Index micro_batch : choices<Index>(o_.micro_batch, {1, 2, 4, 8, 16, 32})) {
        if (rows % micro_batch != 0 || rows / micro_batch > 1 << 16) continue;
        std::size_t fitting = 0;
        while (fitting < stages.size() && add({mesh, stages[fitting], micro_batch,
                                               static_cast<int>(rows / micro_batch), recompute},
                                              samples))
          ++fitting;
        roomy = roomy || fitting >= std::min<std::size_t>(3, stages.size());
        if (fitting == 0) break;
      }
      if (roomy) break;  // recomputing would only be slower
    }
    return samples;
  }

  DryRun dry(const LayoutChoice& choice, DryRunOptions options) const {
    options.on_cpu = o_.hardware.is_cpu;
    options.memory = o_.hardware.memory;
    return dry_run<B>(choice.mesh, options, [&](Rank<B>& rank) { runner_(rank, choice); });
  }

  void run_whole(const LayoutChoice& choice, SearchResult& result, std::string& refusal) const {
    try {
      const DryRun whole = dry(choice, {});
      const RatedLayout rated{choice, whole.fullest().peak, estimate(whole, o_.hardware).seconds};
      if (fits(rated)) return result.fitting.push_back(rated);
      if (!result.nearest || rated.peak.total < result.nearest->peak.total) result.nearest = rated;
    } catch (const Error& error) {
      refusal = cause_of(error);
    }
  }

  /// Returns whether it seems to fit. One sample stands for all schedules that are searched.
  bool add(LayoutChoice choice, Samples& samples) const {
    choice.schedule = o_.schedule.value_or(ScheduleKind::one_f_one_b);
    LayoutChoice brief = choice;
    brief.micro_batches = std::min(choice.micro_batches, 2);
    try {
      const DryRun run = dry(brief, {.ranks = DryRunOptions::Ranks::ends, .threads = 1});
      const Estimate timed = estimate(run, o_.hardware);
      const std::size_t first = samples.rated.size();
      for (const ScheduleKind schedule : choices(
               o_.schedule,
               {ScheduleKind::one_f_one_b, ScheduleKind::zero_bubble, ScheduleKind::interleaved})) {
        choice.schedule = schedule;
        samples.rated.push_back({choice, stretched_peak(run, choice, brief),
                                 stretched_time(timed, choice, brief.micro_batches)});
        if (choice.mesh.pp == 1) break;
      }
      return fits(samples.rated[first]);
    } catch (const Error& error) {
      samples.refusal = cause_of(error);
      return false;
    }
  }

  /// The first stage keeps what a forward pass leaves, for each micro-batch in flight. The other
  /// schedules hold up to half as much again as 1F1B.
  static MemoryUsage stretched_peak(const DryRun& run, const LayoutChoice& choice,
                                    const LayoutChoice& brief) {
    const auto& operations = run.ranks.front().operations;
    const auto begin =
        std::ranges::find_if(operations, [](const auto& o) { return o.phase == phases::forward; });
    require(begin != operations.end(), "the search's body did not call engine.step(batch, loss)");
    const auto end =
        std::find_if(begin + 1, operations.end(), [](const auto& o) { return o.phase != nullptr; });
    const int pp = choice.mesh.pp;
    const double depth = pp == 1                                        ? 1.0
                         : choice.schedule == ScheduleKind::gpipe       ? choice.micro_batches
                         : choice.schedule == ScheduleKind::one_f_one_b ? pp
                                                                        : (1.5 * pp) - 0.5;
    const double more =
        std::min<double>(depth, choice.micro_batches) - std::min(brief.micro_batches, pp);
    const int chunks = brief.schedule == ScheduleKind::interleaved ? 2 : 1;
    MemoryUsage first = run.ranks.front().peak;
    first.total += static_cast<Index>(
        std::min(times(end->activations - begin->activations, chunks, more), 0x1p60));
    return first.total > run.ranks.back().peak.total ? first : run.ranks.back().peak;
  }

  /// The slower stage sets the pace. Each schedule idles as its formula says.
  static double stretched_time(const Estimate& timed, const LayoutChoice& choice, int sampled) {
    const double bubbles =
        (choice.mesh.pp - 1) / (choice.schedule == ScheduleKind::zero_bubble   ? 3.0
                                : choice.schedule == ScheduleKind::interleaved ? 2.0
                                                                               : 1.0);
    double slowest = 0.0;
    double passes_end = 0.0;
    for (const StageEstimate& stage : timed.stages) {
      double seconds = 0.0;
      for (const char* name : {phases::forward, phases::backward, phases::weights}) {
        // The first micro-batch is the typical one: the last also shares the links with reductions.
        Index typical =
            std::ranges::count(stage.passes, name, &StageEstimate::Pass::name) / sampled;
        for (const StageEstimate::Pass& pass : stage.passes) {
          if (pass.name != name) continue;
          seconds += (pass.end - pass.begin) *
                     (typical-- > 0 ? 1 + choice.micro_batches - sampled + bubbles : 1);
          passes_end = std::max(passes_end, pass.end);
        }
      }
      slowest = std::max(slowest, seconds);
    }
    return slowest + timed.seconds - passes_end;
  }

  const SearchOptions& o_;
  const LayoutRunner& runner_;
};

}  // namespace detail

/// Returns the fastest layouts that fit in `options.hardware.memory`. It searches meshes with tp up
/// to 16 and within one host, cp up to 16, and pp up to 64. Throws if no layout is valid for the
/// model and the batch.
template <std::same_as<Meta> B = Meta>
SearchResult search_layouts(const SearchOptions& options, const LayoutRunner& runner) {
  return detail::LayoutSearch<B>(options, runner).run();
}

}  // namespace zeropar
