#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "zeropar/data/loader.hpp"
#include "zeropar/engine/engine.hpp"
#include "zeropar/train/trainer/run.hpp"

namespace zeropar {

/// Runs the training loop around an engine: steps, validation, checkpoints, logs and signal
/// handling.
class Trainer {
 public:
  explicit Trainer(TrainerOptions options) : options_(std::move(options)) {}

  /// Trains on a `DataLoader`, from its first sample or from the resumed checkpoint's position.
  /// `loss` is the function that `Engine::step` takes. All ranks must call this together.
  template <class TheEngine, class LossFunction, class Loader>
  TrainingResult fit(TheEngine& engine, Loader& data, const LossFunction& loss) const {
    return run(engine, loss, data, "", nullptr);
  }

  /// This overload also validates: it evaluates `loss` on a second loader, without gradients or
  /// dropout.
  template <class TheEngine, class LossFunction, class Loader, class ValidationLoader>
  TrainingResult fit(TheEngine& engine, Loader& data, ValidationLoader& validation,
                     const LossFunction& loss) const {
    return run(engine, loss, data, validation.identity(), [&] {
      const Index all = validation.order().steps_until(1);
      Averages averages;
      validation.seek(0);
      for (Index left = std::min(all, options_.validation_batches.value_or(all)); left > 0; --left)
        averages += engine.evaluate(validation.next(), loss);
      return averages;
    });
  }

 private:
  template <class TheEngine, class LossFunction, class Loader>
  TrainingResult run(TheEngine& engine, const LossFunction& loss, Loader& data,
                     const std::string& validation_data, std::function<Averages()> validate) const {
    const SampleOrder& order = data.order();
    std::optional<decltype(engine.capture(loss))> graph;
    if (options_.capture) graph.emplace(engine.capture(loss));  // it may refuse, so before all else
    const auto step = [&](Index position) {
      if (order.step_from(position).size() < order.global_batch()) {
        graph.reset();  // a short step has other shapes, and needs the graph's memory
      } else if (options_.capture && !graph) {
        graph.emplace(engine.capture(loss));
      }
      data.seek(position);
      const auto batch = data.next();
      const detail::HostField first =
          detail::BatchTraits<typename Loader::BatchType>::erase(batch)[0];
      return detail::TakenStep{graph ? (*graph)(batch) : engine.step(batch, loss),
                               first.floating ? std::nullopt : std::optional(first.shape.after(0))};
    };
    const auto loss_at = [&](Index position) {
      graph.reset();  // for its memory
      const Index next = data.position();
      data.seek(position);
      const auto batch = data.next();
      data.seek(next);
      return engine.evaluate(batch, loss).loss();
    };
    return detail::run_training(
        detail::StateAccess::of(engine), options_,
        {order, data.identity(), step, loss_at, std::move(validate), validation_data});
  }

  TrainerOptions options_;
};

}  // namespace zeropar
