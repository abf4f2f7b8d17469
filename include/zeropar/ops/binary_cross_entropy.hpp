#pragma once

#include "zeropar/backend/portable/arithmetic.hpp"
#include "zeropar/ops/loss.hpp"

namespace zeropar {

/// The mean over all elements, for `Replicate` logits and a float field of probabilities. Throws if
/// the shapes differ.
template <Backend B, Real T, class P>
Loss binary_cross_entropy(const Tensor<B, T, P>& logits, const Input<B, T>& targets) {
  namespace kernels = detail::kernels;
  detail::check_loss_inputs<P>();
  detail::require(logits.shape() == targets.shape(), "binary_cross_entropy: the logits are ",
                  logits.shape(), ", but the targets are ", targets.shape());
  Context<B>& context = logits.context();
  const Index size = logits.size();
  const detail::LossTerm term =
      detail::start_term(context, static_cast<float>(size), logits.needs_gradient());
  const Buffer& wanted = targets.exact();
  const Buffer losses = context.template allocate<float>(size);
  context.run(kernels::BinaryCrossEntropy<T>{
      {}, losses.data<float>(), logits.data(), wanted.data<float>(), size});
  context.run(kernels::Total<float>{term.sum.data<float>(), losses.data<float>(), size});

  context.on_backward(term.node, [&context, logits, wanted, size](const Buffer& seed) {
    const Buffer dx = context.template allocate<T>(size);
    context.run(kernels::BinaryCrossEntropyBackward<T>{
        {}, dx.data<T>(), logits.data(), wanted.data<float>(), seed.data<float>(), size});
    context.template add_gradient<T>(*logits.node(), dx, size);
  });
  return Loss(term);
}

}  // namespace zeropar
