#pragma once

#include "zeropar/ops/loss.hpp"

namespace zeropar {
namespace detail::kernels {

/// losses = -target log p - (1 - target) log(1 - p), for p = sigmoid(logit), with no overflow.
template <Real T>
struct BinaryCrossEntropy {
  float* losses;
  const T* logits;
  const float* targets;
  Index count;

  KernelCost cost() const {
    return {times(count, sizeof(T) + (2 * sizeof(float))), times(count, 2)};
  }
  auto arrays() const { return std::tuple(losses, logits, targets); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    const auto z = lanes.load(logits);
    lanes.store(losses,
                maximum(0.0F, z) - (z * lanes.load(targets)) + math::softplus(-magnitude(z)));
  }
};

/// dlogits = (p - target) * *seed
template <Real T>
struct BinaryCrossEntropyBackward {
  T* dlogits;
  const T* logits;
  const float* targets;
  const float* seed;
  Index count;

  KernelCost cost() const { return {times(count, (2 * sizeof(T)) + sizeof(float)), times(count)}; }
  auto arrays() const { return std::tuple(dlogits, logits, targets); }
  ZEROPAR_MATH void operator()(const auto& lanes) const {
    lanes.store(dlogits, (math::sigmoid(lanes.load(logits)) - lanes.load(targets)) * *seed);
  }
};

}  // namespace detail::kernels

/// Returns the binary cross-entropy of `Replicate` logits, averaged over all elements. `targets` is
/// a float field of the batch that holds probabilities. Throws if the shapes differ.
template <Backend B, Real T, class P>
Loss binary_cross_entropy(const Tensor<B, T, P>& logits, const Input<B, T>& targets) {
  namespace kernels = detail::kernels;
  detail::check_loss_inputs<P>();
  detail::require(logits.shape() == targets.shape(), "binary_cross_entropy: the logits are ",
                  logits.shape(), ", but the targets are ", targets.shape());
  Context<B>& context = logits.context();
  detail::require_paired(context, logits.shape(), targets.shape(), "binary_cross_entropy");
  detail::require_shared_out(context, logits.shape(), "binary_cross_entropy");
  const Index size = logits.size();
  const detail::LossTerm term =
      detail::start_term(context, static_cast<float>(size), logits.needs_gradient());
  const Buffer& wanted = targets.exact();
  const Buffer losses = context.template allocate<float>(size);
  context.run(kernels::BinaryCrossEntropy<T>{losses.data<float>(), logits.data(),
                                             wanted.data<float>(), size});
  context.run(kernels::Total<float>{term.sum.data<float>(), losses.data<float>(), size});

  context.on_backward(term.node, [&context, logits, wanted, size](const Buffer& seed) {
    const Buffer dx = context.template allocate<T>(size);
    context.run(kernels::BinaryCrossEntropyBackward<T>{
        dx.data<T>(), logits.data(), wanted.data<float>(), seed.data<float>(), size});
    context.template add_gradient<T>(*logits.node(), dx, size);
  });
  return Loss(term);
}

}  // namespace zeropar
