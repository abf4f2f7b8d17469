#pragma once

#include <chrono>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>

#include "zeropar/train/checkpoints.hpp"

namespace zeropar {

/// After every so many steps, and after every so many epochs; 0 is never.
struct Every {
  Index steps = 0;
  Index epochs = 0;
};

/// Every rank passes the same. Callbacks run on every rank, so they may call the engine.
struct TrainerOptions {
  /// The run ends at the first of these totals, which include what a checkpoint had done.
  std::optional<Index> steps{}, epochs{};
  /// The learning rate of each epoch, from 0. For one per step, see `EngineOptions`.
  std::function<double(Index epoch)> epoch_lr{};
  /// So many non-finite steps in a row are an error. A dynamic loss scale may fall for as long as
  /// it needs, and the first overflow at its minimum is the error.
  Index max_skipped = 10;
  /// Replay whole batches as a CUDA graph.
  bool capture = false;

  /// Validation data is also gone through at the end of the run.
  Every validate_every{};
  std::optional<Index> validation_batches{};  // at most; the default is one epoch

  /// A folder for checkpoints. The end of the run is always saved. A signal, or a file named STOP
  /// in this folder, ends the run early.
  std::string save_to{};
  Every save_every{};
  SaveOptions saving{};
  /// A checkpoint, or a folder whose newest is taken. With `Restore::weights` the run starts anew.
  std::string resume_from{};
  Restore restore = Restore::everything;
  /// Resume, but from the first sample.
  bool reset_data = false;

  /// Where the first rank shows progress; null is nowhere.
  std::FILE* progress = stdout;
  std::optional<Index> steps_per_print{};
  /// A file of JSON lines, and a folder for TensorBoard.
  std::string metrics{}, tensorboard{};

  std::function<void(const RunPosition&, const StepReport&)> on_step{};
  /// With the number of epochs that have ended, and this one's steps that were applied.
  std::function<void(Index epochs, const Averages&)> on_epoch{};
  std::function<void(const RunPosition&, const Averages&)> on_validation{};
  /// Once it is whole and on the disk.
  std::function<void(const std::string& path)> on_checkpoint{};
  /// Asked around every step. If it is true on any rank, all stop as they do for a signal.
  std::function<bool()> should_stop{};
  /// On the first rank only.
  std::function<void(const std::string&)> on_warning = [](const std::string& text) {
    std::fprintf(stderr, "zeropar: warning: %s\n", text.c_str());
  };

  /// With `save_to`, it also saves once this long has passed since the last save; 0 is never.
  std::chrono::milliseconds save_interval{};
  /// The same for `Save::interim`, if there is no `save_interval`. The failure of such a save is
  /// only a warning.
  std::chrono::milliseconds interim_interval = std::chrono::minutes(30);
  /// Resume, but from this position in the data, counted in samples from its start.
  std::optional<Index> start_sample{};
  /// After any resume, and before the first step or any log: the place for checks.
  std::function<void()> on_start{};
  /// After the last step and its save, unless the run was stopped: the place to export. It is
  /// called even if that save failed, whose error is then thrown afterwards.
  std::function<void()> on_finish{};
};

/// Where `Trainer::fit` ended.
struct TrainingResult {
  RunPosition position;
  /// A signal came, or `should_stop` or a STOP file ended the run before its last step.
  bool stopped = false;
  std::optional<Averages> validation{};  // the last
  std::string checkpoint{};              // the last that was saved
  /// The one that stopped it, whichever rank got it. A program should end with 128 plus this.
  int signal = 0;
};

}  // namespace zeropar
