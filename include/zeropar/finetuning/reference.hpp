#pragma once

// A reference is a frozen copy of a model's earlier weights, as DPO needs. Only the trainable
// parameters are copied, so under LoRA the model and its reference share the base weights.

#include <utility>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/nn/frozen.hpp"

namespace zeropar {

/// Copies the current weights into the reference. Call it on all ranks once the weights are loaded,
/// and after `start_pissa`. A resumed checkpoint restores its own reference. Throws unless the
/// model was created with `EngineOptions::keeps_reference`.
template <Backend B>
void take_reference(ShardedModel<B>& model) {
  auto& training = detail::StateAccess::of(model);
  detail::require(training.model().has_references(),
                  "take_reference needs trainable parameters, and EngineOptions::keeps_reference");
  for (const ParameterRecord& record : model.parameters()) {
    if (record.reference != nullptr)
      model.assign(record.reference->name, model.weights(record.name));
  }
  training.awaits_reference() = false;
}

/// Runs `forward()` with the weights saved by `take_reference`, in evaluation mode and without
/// gradients. `x` only supplies the context, so it can be any tensor or ids of the micro-batch.
/// Afterwards the pass returns to the pipeline stage where it was, so the model can run again.
template <class X, class Forward>
auto as_reference(const X& x, const Forward& forward) {
  auto& context = x.context();
  const int chunk = context.chunk();
  // A conversion that is made without a gradient must not serve the model itself.
  context.forget_fanouts();
  const bool before = std::exchange(context.state().as_reference, true);
  auto result = evaluating(x, forward);
  context.state().as_reference = before;
  context.forget_fanouts();
  context.enter_chunk(chunk, "the reference's end");
  return result;
}

}  // namespace zeropar
