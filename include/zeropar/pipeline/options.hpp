#pragma once

#include <optional>
#include <string>
#include <vector>

#include "zeropar/pipeline/schedule.hpp"

namespace zeropar {

/// Says how a model is cut into `pp * chunks_per_stage` chunks, and in which order they run. At
/// pp=1 there is one chunk, and these options have no effect.
struct PipelineOptions {
  /// If unset, the `Policy` decides; the default is 1F1B.
  std::optional<ScheduleKind> schedule{};
  /// The default is 2 for the interleaved schedule, and 1 otherwise.
  std::optional<int> chunks_per_stage{};
  /// A schedule of your own, in place of the two settings above.
  std::optional<PipelineSchedule> custom{};
  /// The names of the layers after which to cut, one for each chunk but the last. Each is a block,
  /// or the layer declared just before a block. By default the blocks are distributed evenly, and
  /// the first chunks take any remainder.
  std::vector<std::string> split_after{};
  /// Glob patterns of the blocks that count when blocks are distributed evenly. By default all do.
  std::vector<std::string> dealt{};
  /// Glob patterns of the parameters that every stage holds a copy of, and so may use.
  std::vector<std::string> shared{};
};

namespace detail {

inline PipelineSchedule choose_schedule(const PipelineOptions& options, int stages,
                                        int micro_batches) {
  if (stages == 1) return make_schedule(ScheduleKind::one_f_one_b, 1, micro_batches);
  if (!options.custom) {
    const ScheduleKind kind = options.schedule.value_or(ScheduleKind::one_f_one_b);
    return make_schedule(
        kind, stages, micro_batches,
        options.chunks_per_stage.value_or(kind == ScheduleKind::interleaved ? 2 : 1));
  }
  const PipelineSchedule& custom = *options.custom;
  require(!options.schedule && !options.chunks_per_stage,
          "a custom pipeline schedule and a built-in one are both set; keep one");
  require(std::ssize(custom.stages) == stages && custom.micro_batches == micro_batches,
          "the custom pipeline schedule has ", custom.stages.size(), " stages and ",
          custom.micro_batches, " micro-batches, but the engine has ", stages, " and ",
          micro_batches);
  require_schedule_size(stages, micro_batches, custom.chunks_per_stage);
  return custom;
}

}  // namespace detail
}  // namespace zeropar
