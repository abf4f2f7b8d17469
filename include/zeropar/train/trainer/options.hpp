#pragma once

#include <chrono>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>

#include "zeropar/train/checkpoints.hpp"

namespace zeropar {

/// A period: an action runs after every `steps` steps and after every `epochs` epochs. 0 turns
/// either off.
struct Every {
  Index steps = 0;
  Index epochs = 0;
};

/// The options of a `Trainer`. Every rank must pass the same options. Callbacks run on every rank,
/// so they may call the engine.
struct TrainerOptions {
  /// The run ends when it reaches either total. Both include the progress of a resumed checkpoint.
  std::optional<Index> steps{}, epochs{};
  /// Returns the learning rate of an epoch, counted from 0. For a rate per step, use
  /// `EngineOptions::lr_schedule`.
  std::function<double(Index epoch)> epoch_lr{};
  /// The run fails after this many consecutive steps with non-finite gradients. With a dynamic loss
  /// scale, it fails at the first overflow at the minimum scale instead.
  Index max_skipped = 10;
  /// Captures the step as a CUDA graph, and replays it for every batch of the full size.
  bool capture = false;

  /// How often to validate. Validation also runs at the end of the run.
  Every validate_every{};
  std::optional<Index> validation_batches{};  // at most; the default is one epoch

  /// The folder for checkpoints. If it is set, the end of the run is always saved. A signal, or a
  /// file named STOP in this folder, ends the run early.
  std::string save_to{};
  Every save_every{};
  SaveOptions saving{};
  /// A checkpoint to resume from, or a folder whose newest checkpoint is used. With
  /// `Restore::weights`, only the weights are loaded, and the run starts at step 0.
  std::string resume_from{};
  Restore restore = Restore::everything;
  /// If true, a resumed run reads its data from the first sample.
  bool reset_data = false;

  /// The stream to which rank 0 prints progress. Null turns that off.
  std::FILE* progress = stdout;
  std::optional<Index> steps_per_print{};
  /// `metrics` is a file for metrics as JSON lines, and `tensorboard` a folder for TensorBoard
  /// logs.
  std::string metrics{}, tensorboard{};

  std::function<void(const RunPosition&, const StepReport&)> on_step{};
  /// Called after each epoch, with the number of finished epochs and the averages of this epoch's
  /// steps that were not skipped.
  std::function<void(Index epochs, const Averages&)> on_epoch{};
  std::function<void(const RunPosition&, const Averages&)> on_validation{};
  /// Called when a checkpoint is complete on disk.
  std::function<void(const std::string& path)> on_checkpoint{};
  /// Polled between steps. If it returns true on any rank, all ranks stop as they do for a signal.
  std::function<bool()> should_stop{};
  /// Receives each warning, on rank 0 only.
  std::function<void(const std::string&)> on_warning = [](const std::string& text) {
    std::fprintf(stderr, "zeropar: warning: %s\n", text.c_str());
  };

  /// With `save_to`, the trainer also saves whenever this much time has passed since the last save.
  /// 0 turns that off.
  std::chrono::milliseconds save_interval{};
  /// If `save_interval` is 0, the trainer saves a `Save::interim` checkpoint at this interval. A
  /// failed interim save gives only a warning.
  std::chrono::milliseconds interim_interval = std::chrono::minutes(30);
  /// If set, a resumed run reads its data from this position, counted in samples from the start.
  std::optional<Index> start_sample{};
  /// Called after any checkpoint is loaded, and before the first step or log. Put your checks here.
  std::function<void()> on_start{};
  /// Called after the last step and its save, unless the run was stopped early. Export the model
  /// here. It is called even if that save failed; the save's error is then thrown afterwards.
  std::function<void()> on_finish{};
};

/// The result of `Trainer::fit`.
struct TrainingResult {
  RunPosition position;
  /// True if a signal arrived, or if `should_stop` or a STOP file ended the run early.
  bool stopped = false;
  std::optional<Averages> validation{};  // the result of the last validation
  std::string checkpoint{};              // the path of the last saved checkpoint
  /// The signal that stopped the run, whichever rank received it, or 0. A program should exit with
  /// 128 plus this number.
  int signal = 0;
};

}  // namespace zeropar
