#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "zeropar/engine/hand_loop.hpp"
#include "zeropar/engine/parallel_model.hpp"
#include "zeropar/engine/step_graph.hpp"

namespace zeropar {

/// An engine trains one rank's part of a model, and owns that part's optimizer state. Create one
/// with `parallelize` or `parallelize_optimizer`.
template <class ThePolicy, Backend B, class Model>
class Engine : public ParallelModel<ThePolicy, B, Model> {
 public:
  Engine(ParallelModel<ThePolicy, B, Model>&& model, const detail::UpdateRule<B>& rule)
      : ParallelModel<ThePolicy, B, Model>(std::move(model)) {
    this->runner().attach(rule);
  }

  /// Runs one optimizer step. `batch` holds this data-parallel rank's samples, and may be empty.
  /// Ranks that differ only in tp, cp or pp must pass the same batch. `loss(model, micro_batch)`
  /// returns a `Loss`.
  ///
  /// With gradient accumulation or a pipeline, `loss` is also called in a pass that computes only
  /// shapes, so it should have no side effects.
  template <class TheBatch, class LossFunction>
  StepReport step(const TheBatch& batch, LossFunction&& loss) {
    auto bound = this->template bind<TheBatch>(loss);
    return this->runner().step(this->erase(batch), std::ref(bound));
  }

  /// `forward`, `backward` and `step()` let you write the accumulation loop yourself. Call
  /// `forward` and then `backward` for each micro-batch, and finish with `step()`. Every rank must
  /// run the same number of micro-batches, at most the policy's count. Pipelines are not supported.
  template <class TheBatch, class LossFunction>
  void forward(const TheBatch& micro_batch, LossFunction&& loss) {
    auto bound = this->template bind<TheBatch>(loss);
    by_hand().forward(this->erase(micro_batch), std::ref(bound));
  }
  void backward() { by_hand().backward(); }
  StepReport step() { return by_hand().step(); }

  /// Returns a callable that runs `step` with this loss function on batches of one fixed shape.
  /// From its third call on, it replays the step as one captured graph. `loss` is then called only
  /// to check each batch, so it must always run the same operations.
  ///
  /// Throws, with the reason, if the step cannot be captured. The engine must outlive the callable,
  /// and must not be moved.
  template <class LossFunction>
  auto capture(LossFunction loss) {
    return [this, loss,
            graph = std::make_unique<detail::StepGraph<B>>(this->runner())]<class TheBatch>(
               const TheBatch& batch) {
      auto bound = this->template bind<TheBatch>(loss);
      return graph->step(this->erase(batch), std::ref(bound));
    };
  }

  /// Sets a constant learning rate for all later steps, replacing any schedule.
  void set_lr(float lr) { this->runner().rates().set(lr); }

  /// Returns a parameter's full gradient from the last step, on every rank. The loss scale is
  /// divided out, and clipping is not applied.
  HostTensor<float> gradient(std::string_view name) {
    return this->runner().gradient(this->parameter(name));
  }

 private:
  detail::HandLoop<B>& by_hand() {
    if (!by_hand_) by_hand_ = std::make_shared<detail::HandLoop<B>>(this->runner());
    return *by_hand_;
  }

  std::shared_ptr<detail::HandLoop<B>> by_hand_;  // shared, so that it is compiled only where used
};

/// Adds a sharded optimizer to a model, and returns the engine. `optimizer` is any of those in
/// optim/optimizers.hpp. All ranks must call this together.
template <class ThePolicy, Backend B, class Model, class Optimizer = AdamW>
Engine<ThePolicy, B, Model> parallelize_optimizer(ParallelModel<ThePolicy, B, Model>&& model,
                                                  const Optimizer& optimizer) {
  return {std::move(model), detail::update_rule<B>(optimizer)};
}

/// Runs `parallelize_model` and `parallelize_optimizer` in one call. All ranks must call this
/// together. Throws if the model, its plan or a setting does not fit the mesh, or differs between
/// ranks.
template <class ThePolicy, class Model, Backend B, class Optimizer = AdamW, class... Arguments>
Engine<ThePolicy, B, Model> parallelize(Rank<B>& rank, const Optimizer& optimizer,
                                        const EngineOptions& options,
                                        const Arguments&... arguments) {
  const detail::UpdateRule<B> rule = detail::update_rule<B>(optimizer);
  return {{rank, rule.fewest_states(), options, arguments...}, rule};
}

template <class ThePolicy, class Model, Backend B, class Optimizer = AdamW, class... Arguments>
Engine<ThePolicy, B, Model> parallelize(Rank<B>& rank, const Optimizer& optimizer,
                                        const Arguments&... arguments) {
  return parallelize<ThePolicy, Model>(rank, optimizer, EngineOptions{}, arguments...);
}

}  // namespace zeropar
