#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "zeropar/pipeline/schedule.hpp"

namespace zeropar {

/// The time that one chunk takes for each kind of action on one micro-batch. In a schedule without
/// `weights` actions, a backward pass takes `backward + weights`.
struct ActionCosts {
  double forward = 1.0;
  double backward = 1.0;
  double weights = 1.0;
};

/// Simulates a schedule, to find when each action would run if transfers took no time.
class Timeline {
 public:
  struct Span {
    PipelineAction action;
    double begin, end;
  };

  /// Throws unless the schedule has every action once, on its own stage, and cannot deadlock.
  explicit Timeline(const PipelineSchedule& schedule, const ActionCosts& costs = {})
      : stages_(schedule.stages.size()),
        micro_batches_(schedule.micro_batches),
        defers_(schedule.defers_weights()) {
    detail::require_schedule_size(std::ssize(stages_), micro_batches_, schedule.chunks_per_stage);
    chunks_ = schedule.chunks();
    ends_.assign(detail::to_size((defers_ ? 3 : 2) * micro_batches_ * chunks_), unlisted);
    require_each_action_once(schedule);
    for (bool advanced = true; advanced;) {
      advanced = false;
      for (std::size_t s = 0; s < stages_.size(); ++s) {
        advanced = advance(stages_[s], schedule.stages[s], costs) || advanced;
      }
    }
    require_finished(schedule);
  }

  const std::vector<std::vector<Span>>& stages() const { return stages_; }
  double length() const { return length_; }

  /// Returns the fraction of the step in which a stage is idle (the bubble), averaged over stages.
  double idle_share() const {
    return 1.0 - (busy_ / length_ / static_cast<double>(stages_.size()));
  }

 private:
  using Kind = PipelineAction::Kind;

  static constexpr double unlisted = -2.0;
  static constexpr double pending = -1.0;

  double& end_of(const PipelineAction& a) {
    const Index pass = (static_cast<Index>(a.kind) * micro_batches_) + a.micro_batch;
    return ends_[detail::to_size((pass * chunks_) + a.chunk)];
  }

  void require_each_action_once(const PipelineSchedule& schedule) {
    const Index stages = std::ssize(stages_);
    for (Index stage = 0; stage < stages; ++stage) {
      for (const PipelineAction& a : schedule.stages[detail::to_size(stage)]) {
        detail::require(a.micro_batch >= 0 && a.micro_batch < micro_batches_ && a.chunk >= 0 &&
                            a.chunk < chunks_ && a.chunk % stages == stage,
                        "the pipeline schedule gives stage ", stage, " the ", a, ", but there are ",
                        micro_batches_, " micro-batches and ", chunks_,
                        " chunks, and chunk c is on stage c % ", stages);
        detail::require(end_of(a) == unlisted, "the pipeline schedule has the ", a, " twice");
        end_of(a) = pending;
      }
    }
    const Index missing = std::find(ends_.begin(), ends_.end(), unlisted) - ends_.begin();
    detail::require(missing == std::ssize(ends_), "the pipeline schedule lacks the ",
                    PipelineAction{static_cast<Kind>(missing / chunks_ / micro_batches_),
                                   static_cast<int>(missing / chunks_ % micro_batches_),
                                   static_cast<int>(missing % chunks_)});
  }

  /// What must have ended first. The first chunk's forward pass waits for nothing, and gets itself.
  PipelineAction cause_of(const PipelineAction& a) const {
    if (a.kind == Kind::forward) return {a.kind, a.micro_batch, std::max(a.chunk - 1, 0)};
    if (a.kind == Kind::weights) return {Kind::backward, a.micro_batch, a.chunk};
    if (a.chunk + 1 == chunks_) return {Kind::forward, a.micro_batch, a.chunk};
    return {a.kind, a.micro_batch, a.chunk + 1};
  }

  bool advance(std::vector<Span>& done, const std::vector<PipelineAction>& actions,
               const ActionCosts& costs) {
    const std::size_t before = done.size();
    while (done.size() < actions.size()) {
      const PipelineAction& a = actions[done.size()];
      const double ready = a.kind == Kind::forward && a.chunk == 0 ? 0.0 : end_of(cause_of(a));
      if (ready == pending) break;
      const double cost = a.kind == Kind::forward ? costs.forward
                          : a.kind == Kind::weights
                              ? costs.weights
                              : costs.backward + (defers_ ? 0.0 : costs.weights);
      const double begin = std::max(ready, done.empty() ? 0.0 : done.back().end);
      done.push_back({a, begin, end_of(a) = begin + cost});
      busy_ += cost;
      length_ = std::max(length_, begin + cost);
    }
    return done.size() > before;
  }

  void require_finished(const PipelineSchedule& schedule) const {
    std::string stuck;
    for (std::size_t s = 0; s < stages_.size(); ++s) {
      if (stages_[s].size() == schedule.stages[s].size()) continue;
      const PipelineAction& a = schedule.stages[s][stages_[s].size()];
      stuck += detail::concat("; stage ", s, " cannot start the ", a, " before the ", cause_of(a));
    }
    detail::require(stuck.empty(), "the pipeline schedule would deadlock", stuck);
  }

  std::vector<std::vector<Span>> stages_;
  Index micro_batches_;
  Index chunks_ = 0;
  bool defers_;
  std::vector<double> ends_;  // by kind, micro-batch and chunk
  double length_ = 0.0;
  double busy_ = 0.0;
};

}  // namespace zeropar
