#pragma once

// Where a run that loads a checkpoint goes on.

#include <algorithm>
#include <string>

#include "zeropar/data/sample_order.hpp"
#include "zeropar/train/trainer/options.hpp"

namespace zeropar::detail {

/// What the trainer itself keeps among a checkpoint's notes.
struct TrainerNotes {
  std::string global_batch{};
  std::string metrics{};  // the identity of that file
  bool learned = false;

  void add_to(RunPosition& position) const {
    position.notes["global_batch"] = global_batch;
    if (!metrics.empty()) position.notes["metrics"] = metrics;
    if (!learned) position.notes["learned"] = "no";
  }

  static TrainerNotes take_from(RunPosition& position) {
    const auto take = [&](const char* name) {
      const auto note = position.notes.extract(name);
      return note ? note.mapped() : std::string();
    };
    return {take("global_batch"), take("metrics"), take("learned").empty()};
  }
};

/// A total of 0 asks for no step.
inline bool only_loads(const TrainerOptions& options) {
  return options.steps == 0 || options.epochs == 0;
}

/// Throws if the checkpoint is beyond the end of the run, or if its place in other data is not
/// given. The data does not matter to a run that only loads.
inline RunPosition resumed_position(RunPosition saved, const TrainerOptions& options,
                                    const SampleOrder& order, const std::string& data) {
  const std::string& from = options.resume_from;
  require(saved.step <= SampleOrder::endless && saved.samples <= SampleOrder::endless, from,
          " is at a step or sample that no run reaches");
  if (only_loads(options)) return saved;

  const bool moves = options.reset_data || options.start_sample;
  // A run that is just at its total is finished.
  const Index total = options.steps.value_or(SampleOrder::endless);
  require(total > saved.step || (total == saved.step && !moves), from, " is already at step ",
          saved.step, ", so a run of ", total,
          " steps in all would take none; the total includes the checkpoint's steps");
  require(moves || saved.samples == 0 || saved.data.empty() || saved.data == data, from,
          " had read ", saved.samples, " samples of other data: ", saved.data, ", and not ", data,
          ". Give the run its earlier data, length and seed, or say where to start in the new data "
          "with --reset-data or --start-sample N (TrainerOptions::reset_data or start_sample)");
  if (moves) saved.samples = options.start_sample.value_or(0);
  saved.data = data;

  // The last step of a finished run may have reached into the next epoch.
  const Index step_before = std::max<Index>(0, saved.samples - (moves ? 0 : order.global_batch()));
  const Index epochs_done = order.epoch_of(step_before);
  require(epochs_done < options.epochs.value_or(epochs_done + 1), from, " is already past epoch ",
          epochs_done, ", so a run of ", options.epochs.value_or(0),
          " epochs in all would take no step; the total includes the checkpoint's epochs");
  return saved;
}

}  // namespace zeropar::detail
