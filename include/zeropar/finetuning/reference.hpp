#pragma once

// A model beside its own earlier self. Only the trainable parameters are held twice, so under LoRA
// the two share the base model.

#include <utility>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/nn/frozen.hpp"

namespace zeropar {

/// Makes the present weights those of the reference. Call it once they are loaded, and after
/// `start_pissa`. A resumed checkpoint brings its own. Collective. Throws unless the model was made
/// with `EngineOptions::keeps_reference`.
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

/// `forward()` with the weights of `take_reference`, as in evaluation and with no gradients. `x` is
/// any tensor or ids of the micro-batch. A pipeline then goes back to where it stood, so that the
/// model can run again.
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
