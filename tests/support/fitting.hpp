#pragma once

// One small job for the trainer, compiled once.

#include "support/tower.hpp"
#include "zeropar/train/trainer.hpp"

namespace test {

using TowerEngine = zp::Engine<AnyLayout<>, zp::Cpu, Tower>;

/// Samples of [2, 4] for a `Tower`.
std::vector<Regression> regression_samples(unsigned count, unsigned seed = 0);

struct Fitting {
  zp::TrainerOptions options{};
  Layout layout{};
  zp::LoaderOptions loading{.global_batch = 4, .shuffle_seed = 1};
  std::vector<Regression> data = regression_samples(10), held_out{};
  /// Gives each rank callbacks of its own.
  std::function<void(zp::TrainerOptions&, TowerEngine&)> adjust{};
};

struct Fitted {
  zp::TrainingResult result;
  std::vector<float> losses, rates;
  Named weights;
};

/// The first rank's outcome. The loss is `regression_loss`, with the mean of x as the statistic
/// `a "mean"`. Progress is shown only where `options` names a file other than standard output.
Fitted fit(const Fitting& fitting);

}  // namespace test
