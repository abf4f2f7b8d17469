#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "zeropar/train/planner/dry_run.hpp"
#include "zeropar/train/planner/durations.hpp"

namespace zeropar {

/// The estimated timeline of a step on the first rank of one pipeline stage. Times are in seconds.
struct StageEstimate {
  struct Pass {
    const char* name;  // "forward", "backward", "weight gradients" or "update"
    double begin, end;
  };
  struct Moment {
    double time;
    Index live, activations, buffers;  // bytes
  };

  int rank = 0;
  double computing = 0.0;
  std::vector<Pass> passes{};
  std::vector<Moment> memory{};
};

/// The estimated duration of a step, and where that time goes.
struct Estimate {
  double seconds = 0.0;
  /// The next three are fractions of the step, averaged over the stages. They add up to 1.
  double computing = 0.0;
  // waiting for transfers that are not overlapped, or the host's update
  double communicating = 0.0;
  double idle = 0.0;  // waiting for other stages
  std::vector<StageEstimate> stages{};
};

namespace detail {

/// Runs each rank's operations on one clock for each of its tracks.
class StepClock final : public Matcher::Clock {
 public:
  StepClock(const std::vector<const RankRun*>& runs, const Hardware& hardware)
      : hardware_(hardware) {
    for (const RankRun* run : runs) ranks_.push_back({run, {run->rank}});
  }

  double arrive(std::size_t place) override {
    Progress& rank = ranks_[place];
    for (; rank.next < rank.run->operations.size(); ++rank.next) {
      const meta::Operation& operation = rank.run->operations[rank.next];
      if (operation.kind == Kind::launch) return take_turn(rank, operation);
      run(rank, operation);
    }
    return *std::max_element(rank.clocks.begin(), rank.clocks.end());
  }

  void leave(std::size_t place, const RecordedLaunch& launch, double all_there) override {
    Progress& rank = ranks_[place];
    const meta::Operation& operation = rank.run->operations[rank.next++];
    double& clock = start_of(rank, operation);
    const double ready = clock;
    // An update that waits for the other stages' losses has not really begun.
    if (rank.in_pass && launch.axis == Axis::pp)
      rank.stage.passes.back().begin += all_there - clock;
    rank.hands_over = launch.axis == Axis::pp;
    clock = all_there + seconds_of(launch, rank.run->rank, hardware_);
    const bool far = crosses_hosts(launch, rank.run->rank, hardware_);
    clock += share_links(rank, operation.track, far, all_there, clock);
    rank.transfer_on(operation.track) = {clock, far};
    rank.turn = {hardware_.groups_overlap ? ready : clock, rank.hands_over};
  }

  /// Once all launches have been played.
  Estimate finish(bool pipelined) {
    Estimate result;
    for (std::size_t place = 0; place < ranks_.size(); ++place)
      result.seconds = std::max(result.seconds, arrive(place));
    const double all = result.seconds * static_cast<double>(ranks_.size());
    for (Progress& rank : ranks_) {
      double idle = result.seconds - rank.busy_between;
      for (const StageEstimate::Pass& pass : rank.stage.passes) idle -= pass.end - pass.begin;
      result.idle += pipelined ? idle / all : 0.0;
      result.computing += rank.stage.computing / all;
      result.stages.push_back(std::move(rank.stage));
    }
    result.communicating = std::max(0.0, 1.0 - result.computing - result.idle);
    return result;
  }

 private:
  using Kind = meta::Operation::Kind;
  using Track = meta::Track;

  struct Mark {
    double time = 0.0;
    bool of_handover = false;
    Track track = Track::compute;
  };

  /// The latest launch on a track.
  struct Transfer {
    double end = 0.0;
    bool crosses_hosts = false;
  };

  struct Progress {
    const RankRun* run;
    StageEstimate stage;
    std::size_t next = 0;
    std::array<double, 3> clocks{};  // by track
    std::vector<Mark> events{};
    std::array<Transfer, 3> transfers{};  // by track
    Mark turn{};                          // when its next launch may start
    bool hands_over = false;              // in its latest launch
    bool in_pass = false;
    double busy_between = 0.0;  // passes, with anything but waiting for another stage

    double& clock(Track track) { return clocks[static_cast<std::size_t>(track)]; }
    Transfer& transfer_on(Track track) { return transfers[static_cast<std::size_t>(track)]; }
  };

  /// Nothing starts before the host has issued it.
  double& start_of(Progress& rank, const meta::Operation& operation) const {
    const bool shared = hardware_.is_cpu && operation.track == Track::side;
    double& clock = rank.clock(shared ? Track::compute : operation.track);
    return clock = std::max(clock, rank.clock(Track::host));
  }

  static void wait(Progress& rank, Track track, double& clock, const Mark& event) {
    if (track == Track::compute && !rank.in_pass && !event.of_handover)
      rank.busy_between += std::max(0.0, event.time - clock);
    clock = std::max(clock, event.time);
  }

  /// The recorded events order only the launches of one group. A launch also waits for the start of
  /// the rank's previous one, and for its end where groups cannot overlap.
  double take_turn(Progress& rank, const meta::Operation& launch) const {
    double& clock = start_of(rank, launch);
    wait(rank, launch.track, clock, rank.turn);
    return clock;
  }

  /// Two launches on the same links each get half of the bandwidth while both run. This delays the
  /// other stream's launch, and returns the equal delay of the one from `begin` to `end`.
  static double share_links(Progress& rank, Track track, bool far, double begin, double end) {
    const Track beside = track == Track::side ? Track::compute : Track::side;
    Transfer& other = rank.transfer_on(beside);
    if (other.crosses_hosts != far || other.end <= begin) return 0.0;
    const double delay = std::min(other.end, end) - begin;
    for (Mark& event : rank.events) {
      if (event.track == beside && event.time >= other.end) event.time += delay;
    }
    rank.clock(beside) += delay;
    other.end += delay;
    return delay;
  }

  void run(Progress& rank, const meta::Operation& operation) const {
    double& clock = start_of(rank, operation);
    rank.events.resize(std::max(rank.events.size(), to_size(operation.event) + 1));
    Mark& event = rank.events[to_size(operation.event)];
    switch (operation.kind) {
      case Kind::kernel: clock += run_kernel(rank, operation, clock); break;
      case Kind::host_copy: clock += operation.cost.bytes / hardware_.copy_bandwidth; break;
      case Kind::disk: clock += operation.cost.bytes / hardware_.disk_bandwidth; break;
      case Kind::record: event = {clock, rank.hands_over, operation.track}; break;
      case Kind::wait: wait(rank, operation.track, clock, event); break;
      case Kind::drain: rank.clock(Track::host) = clock; break;
      case Kind::begin: rank.stage.passes.push_back({operation.phase, clock, clock}); break;
      case Kind::end: rank.stage.passes.back().end = clock; break;
      case Kind::launch: break;
    }
    if (operation.phase != nullptr) rank.in_pass = operation.kind == Kind::begin;
  }

  double run_kernel(Progress& rank, const meta::Operation& operation, double time) const {
    if (operation.track == Track::host) return operation.cost.bytes / hardware_.host_bandwidth;
    const double seconds = seconds_of(operation.cost, hardware_);
    if (operation.track == Track::side) return seconds;
    rank.stage.computing += seconds;
    rank.busy_between += rank.in_pass ? 0.0 : seconds;
    rank.stage.memory.push_back({time, operation.live, operation.activations, operation.buffers});
    return seconds;
  }

  const Hardware& hardware_;
  std::vector<Progress> ranks_;
};

}  // namespace detail

/// Estimates the duration of the dry run's last step on this hardware. Throws if the dry run did
/// not call `engine.step`.
inline Estimate estimate(const DryRun& run, const Hardware& hardware) {
  std::vector<const RankRun*> timed;
  for (const RankRun& rank : run.ranks) {
    if (!rank.operations.empty()) timed.push_back(&rank);
  }
  detail::require(!timed.empty(), "estimate: the dry run did not call engine.step(batch, loss)");
  detail::StepClock clock(timed, hardware);
  detail::Matcher(timed, true, clock).play();
  return clock.finish(run.mesh.pp > 1);
}

}  // namespace zeropar
