#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "zeropar/engine/hand_loop.hpp"
#include "zeropar/engine/parallel_model.hpp"
#include "zeropar/engine/step_graph.hpp"

namespace zeropar {

/// One rank's share of a model and its optimizer. Made by `parallelize` or `parallelize_optimizer`.
template <class ThePolicy, Backend B, class Model>
class Engine : public ParallelModel<ThePolicy, B, Model> {
 public:
  Engine(ParallelModel<ThePolicy, B, Model>&& model, const detail::UpdateRule<B>& rule)
      : ParallelModel<ThePolicy, B, Model>(std::move(model)) {
    this->runner().attach(rule);
  }

  /// One optimizer step. `batch` holds this data-parallel rank's samples, perhaps none, and is the
  /// same across the other axes. `loss(model, micro_batch)` returns a `Loss`.
  ///
  /// With accumulation or a pipeline, `loss` is also called on shapes alone, so it should have no
  /// side effects.
  template <class TheBatch, class LossFunction>
  StepReport step(const TheBatch& batch, LossFunction&& loss) {
    auto bound = this->template bind<TheBatch>(loss);
    return this->runner().step(this->erase(batch), std::ref(bound));
  }

  /// The same by hand: `forward` and `backward` for each micro-batch, up to the policy's count and
  /// equally often on every rank, and then `step()`. Not under a pipeline.
  template <class TheBatch, class LossFunction>
  void forward(const TheBatch& micro_batch, LossFunction&& loss) {
    auto bound = this->template bind<TheBatch>(loss);
    by_hand().forward(this->erase(micro_batch), std::ref(bound));
  }
  void backward() { by_hand().backward(); }
  StepReport step() { return by_hand().step(); }

  /// `step` with this loss function, as a callable that takes batches of one shape. From its third
  /// call on, it replays the step as one graph; `loss` then only checks each batch, so it must
  /// always do the same. Throws, with the reason, where graphs cannot work. The engine must outlive
  /// the callable and stay where it is.
  template <class LossFunction>
  auto capture(LossFunction loss) {
    return [this, loss,
            graph = std::make_unique<detail::StepGraph<B>>(this->runner())]<class TheBatch>(
               const TheBatch& batch) {
      auto bound = this->template bind<TheBatch>(loss);
      return graph->step(this->erase(batch), std::ref(bound));
    };
  }

  /// For the steps from now on, in place of any schedule.
  void set_lr(float lr) { this->runner().rates().set(lr); }

  /// A parameter's whole gradient in the last step, unscaled and unclipped, on every rank.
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

/// Gives a model its sharded optimizer: any of optim/optimizers.hpp. Collective.
template <class ThePolicy, Backend B, class Model, class Optimizer = AdamW>
Engine<ThePolicy, B, Model> parallelize_optimizer(ParallelModel<ThePolicy, B, Model>&& model,
                                                  const Optimizer& optimizer) {
  return {std::move(model), detail::update_rule<B>(optimizer)};
}

/// `parallelize_model` and `parallelize_optimizer` in one call. Collective. Throws if the model,
/// its plan or a setting does not fit the mesh, or differs between ranks.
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
