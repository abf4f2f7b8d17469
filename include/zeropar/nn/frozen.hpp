#pragma once

#include <utility>

#include "zeropar/nn/scope.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// Runs `forward()` in evaluation mode: with no dropout, no routing noise and no balance loss.
/// Gradients still flow through it. `x` only supplies the context, so it can be any tensor or ids
/// of the micro-batch.
template <class X, class Forward>
auto evaluating(const X& x, const Forward& forward) {
  auto& context = x.context();
  const bool training = std::exchange(context.state().noise.training, false);
  const bool balances = std::exchange(context.state().watch.balances, false);
  auto result = forward();
  context.state().noise.training = training;
  context.state().watch.balances = balances;
  return result;
}

/// Wraps a layer or a whole model so that it is never trained and always runs in evaluation mode.
/// ZeRO-3 still shards its weights. It saves activations only if its input needs a gradient.
template <class Layer>
class Frozen : public Layer {
 public:
  template <class... Arguments>
  explicit Frozen(const Scope& scope, const Arguments&... arguments)
      : Layer(scope.frozen(), arguments...) {}

  template <class X, class... Extra>
  auto operator()(const X& x, const Extra&... extra) const {
    return evaluating(x, [&] { return Layer::operator()(x, extra...); });
  }

  /// Calls the model's `from_embeddings` in evaluation mode. To call any other member in that mode,
  /// wrap the call in `evaluating`.
  template <class X, class... Extra>
  auto from_embeddings(const X& x, const Extra&... extra) const {
    return evaluating(x, [&] { return Layer::from_embeddings(x, extra...); });
  }
};

}  // namespace zeropar
