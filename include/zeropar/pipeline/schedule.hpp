#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// One pass of one micro-batch through one chunk of the model. Chunk c is on stage c % stages.
struct PipelineAction {
  enum class Kind : std::uint8_t {
    forward,
    backward,  // leaves out the weight gradients if the schedule has `weights` actions
    weights,
  };

  Kind kind;
  int micro_batch;
  int chunk;

  friend std::string to_string(const PipelineAction& action) {
    constexpr std::array names{"forward", "backward", "weight gradients"};
    return detail::concat(names[static_cast<std::size_t>(action.kind)], " of micro-batch ",
                          action.micro_batch, " in chunk ", action.chunk);
  }
};

/// Lists the actions of each stage in one step, in order. The transfers between stages are derived
/// from it.
struct PipelineSchedule {
  static constexpr Index max_passes = Index{1} << 22;  // micro-batches times chunks

  int micro_batches = 1;
  int chunks_per_stage = 1;
  std::vector<std::vector<PipelineAction>> stages{};

  int chunks() const { return chunks_per_stage * static_cast<int>(stages.size()); }

  bool defers_weights() const {
    const auto is_weights = [](PipelineAction a) {
      return a.kind == PipelineAction::Kind::weights;
    };
    return std::any_of(stages.begin(), stages.end(), [&](const auto& actions) {
      return std::any_of(actions.begin(), actions.end(), is_weights);
    });
  }
};

/// The built-in schedules, which `make_schedule` builds.
enum class ScheduleKind : std::uint8_t { gpipe, one_f_one_b, interleaved, zero_bubble };

/// Returns the schedule's name, as `train --schedule` takes it.
inline std::string to_string(ScheduleKind kind) {
  return std::array{"gpipe", "1f1b", "interleaved", "zero-bubble"}[static_cast<std::size_t>(kind)];
}

namespace detail {

inline void require_schedule_size(Index stages, Index micro_batches, Index chunks_per_stage) {
  require(stages >= 1 && micro_batches >= 1 && chunks_per_stage >= 1,
          "a pipeline schedule needs at least one stage, micro-batch and chunk per stage, not ",
          stages, ", ", micro_batches, " and ", chunks_per_stage);
  require(micro_batches * chunks_per_stage <= PipelineSchedule::max_passes / stages, micro_batches,
          " micro-batches through ", stages * chunks_per_stage,
          " chunks are more than the limit of ", PipelineSchedule::max_passes, " passes per step");
}

/// A stage's passes of one direction: each round of micro-batches goes through its chunks in turn.
inline std::vector<PipelineAction> passes_in_rounds(const PipelineSchedule& schedule, int stage,
                                                    int rounds, PipelineAction::Kind kind) {
  const auto stages = static_cast<int>(schedule.stages.size());
  const int own = schedule.chunks_per_stage;
  std::vector<PipelineAction> passes;
  for (int round = 0; round < rounds; ++round) {
    const Range members = share_of(schedule.micro_batches, rounds, round);
    for (int turn = 0; turn < own; ++turn) {
      const int local = kind == PipelineAction::Kind::forward ? turn : own - 1 - turn;
      for (Index micro = members.begin; micro < members.end; ++micro) {
        passes.push_back({kind, static_cast<int>(micro), (local * stages) + stage});
      }
    }
  }
  return passes;
}

}  // namespace detail

/// Builds a built-in schedule. Each starts with some forward passes, and then alternates one
/// forward pass with one backward pass; they differ in how many come first. Zero-bubble (ZB-H1 of
/// Qi et al., 2024) is 1F1B in which stage s delays its weight gradients by s micro-batches, to
/// compute them when it would otherwise be idle.
///
/// Throws if a count is below 1, or if `chunks_per_stage` exceeds 1 and the schedule is not
/// interleaved.
inline PipelineSchedule make_schedule(ScheduleKind kind, int stages, int micro_batches,
                                      int chunks_per_stage = 1) {
  using Kind = PipelineAction::Kind;
  detail::require_schedule_size(stages, micro_batches, chunks_per_stage);
  detail::require(chunks_per_stage == 1 || kind == ScheduleKind::interleaved, "the schedule ", kind,
                  " has one chunk per stage, not ", chunks_per_stage, "; use interleaved");
  PipelineSchedule schedule{micro_batches, chunks_per_stage};
  schedule.stages.resize(detail::to_size(stages));
  const int rounds = std::max(1, micro_batches / stages);
  for (int stage = 0; stage < stages; ++stage) {
    const auto forward = detail::passes_in_rounds(schedule, stage, rounds, Kind::forward);
    const auto backward = detail::passes_in_rounds(schedule, stage, rounds, Kind::backward);
    const Index passes = std::ssize(forward);
    const Index later_stages = stages - 1 - stage;
    const Index lead = kind == ScheduleKind::gpipe ? passes
                       : chunks_per_stage == 1
                           ? later_stages
                           : ((chunks_per_stage - 1) * detail::ceil_div(micro_batches, rounds)) +
                                 (2 * later_stages);
    std::vector<PipelineAction>& actions = schedule.stages[detail::to_size(stage)];
    const auto add = [&](const std::vector<PipelineAction>& from, Index i, Kind as) {
      if (i < 0 || i >= passes) return;
      actions.push_back(from[detail::to_size(i)]);
      actions.back().kind = as;
    };
    for (Index i = -std::min(lead, passes); i < passes + stage; ++i) {
      add(forward, i + std::min(lead, passes), Kind::forward);
      add(backward, i, Kind::backward);
      if (kind == ScheduleKind::zero_bubble) add(backward, i - stage, Kind::weights);
    }
  }
  return schedule;
}

}  // namespace zeropar
