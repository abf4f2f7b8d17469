#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/fp8_operand.hpp"
#include "zeropar/ops/vector_parameter.hpp"

namespace zeropar {

/// Chooses what an RMS norm multiplies by. Gemma uses `one_plus_weight`, where the 1 is added in
/// fp32 and the weight starts at zero.
enum class NormGain : std::uint8_t { weight, one_plus_weight };

/// The result of `add_rms_norm`: a + b, and that sum normalised.
template <class X>
struct NormedSum {
  X sum;
  X normed;
};

/// Returns a + b lazily: the first operation that reads the result computes it. An RMS norm fuses
/// the addition into its own kernel.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> add_in_next_norm(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  detail::placing::refuse<std::is_same_v<P, Q> ? detail::placing::Misfit::none
                                               : detail::placing::Misfit::sum>();
  detail::require(a.shape() == b.shape(), "add: the shapes ", a.shape(), " and ", b.shape(),
                  " differ");
  Context<B>& context = a.context();
  detail::require_paired(context, a.shape(), b.shape(), "add");
  Tensor<B, T, P> sum(context, a.shape(), a.needs_gradient() || b.needs_gradient());
  context.on_backward(
      sum.node(), [&context, left = a.node(), right = b.node(), size = a.size()](const Buffer& dy) {
        context.template add_gradient<T>(*left, dy, size);
        context.template add_gradient<T>(*right, dy, size);
      });
  const std::array addends{a.buffer(), b.buffer()};
  if (a.context().computes()) sum.node()->addends = addends;
  return sum;
}

namespace detail {

template <Backend B, Real T, class P>
void check_norm_input(const Tensor<B, T, P>& x, Parameter vector, const char* operation) {
  static_assert(!is_one_of<P, Partial, Shard<feature>>,
                "zeropar: a norm needs whole rows, but its input is Partial or split on features; "
                "redistribute<Replicate> it first, or add GatherOutput to the layer before it");
  require(x.shape().dims() > 0 && vector->shape == Shape{x.shape()[feature]}, operation, ": ",
          vector->name, " is ", vector->shape, ", but needs one value for each feature of ",
          x.shape());
  require_whole_features(x, vector->name);
  require_features_apart(x.context(), x.shape(), vector->name);
}

template <Backend B, Real T, class P>
Tensor<B, T, P> normalize(const Tensor<B, T, P>& x, Parameter weight, float epsilon,
                          NormGain gain) {
  check_norm_input(x, weight, "rms_norm");
  const float offset = gain == NormGain::one_plus_weight ? 1.0F : 0.0F;
  Context<B>& context = x.context();
  const VectorParameter<B, T> vector(context, weight, P::placement);
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient() || weight->trainable);
  const Buffer inverse_rms = context.template allocate<float>(x.rows());
  const Buffer w = vector.value();
  std::array<Buffer, 2> addends;
  if (context.computes()) addends.swap(x.node()->addends);
  // Under sequence parallelism the product takes a gathered copy.
  const bool feeds_product = !P::placement.sharded() || context.rank().size(Axis::tp) == 1;
  run_before_product<T>(context,
                        kernels::RmsNormForward<T>{y.data(), inverse_rms.data<float>(),
                                                   addends[0] ? addends[0].data<T>() : x.data(),
                                                   w.data<T>(), x.rows(), x.columns(), epsilon,
                                                   addends[1].data<T>(), x.data(), offset},
                        y.buffer(), y.size(), feeds_product && weight->in_block);

  // One closure for both gradients: they come from the same pass over the rows.
  context.on_backward(y.node(), weight, [=, &context](const Buffer& dy) {
    const Buffer current = vector.value();
    GradientTarget<T> dx;
    if (x.needs_gradient()) dx = context.template gradient<T>(*x.node(), x.size());
    const auto write = [&](GradientTarget<float> dw) {
      run_before_product<T>(
          context,
          kernels::RmsNormBackward<T>{dx.data, dw.data, dy.data<T>(), x.data(),
                                      inverse_rms.data<float>(), current.data<T>(), x.rows(),
                                      x.columns(), dx.accumulate, dw.accumulate, offset},
          x.node()->gradient, x.size(), feeds_product && dx.data != nullptr);
    };
    if (!weight->trainable) return write({});
    vector.write_gradient(write);
  });
  return y;
}

}  // namespace detail

/// Returns x / sqrt(mean(x^2) + epsilon) * weight, over the last dimension. The result has the
/// placement of x, which must not be `Partial` or split on features. Throws unless the weight has
/// one value per feature.
template <Backend B, Real T, class P>
Tensor<B, T, P> rms_norm(const Tensor<B, T, P>& x, Parameter weight, float epsilon,
                         NormGain gain = NormGain::weight) {
  return detail::normalize(x, weight, epsilon, gain);
}

/// Returns a + b and its `rms_norm` from one pass over memory. Placements and errors are those of
/// `+` and `rms_norm`.
template <Backend B, Real T, class P, class Q>
NormedSum<Tensor<B, T, P>> add_rms_norm(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b,
                                        Parameter weight, float epsilon,
                                        NormGain gain = NormGain::weight) {
  const Tensor<B, T, P> sum = add_in_next_norm(a, b);
  return {sum, detail::normalize(sum, weight, epsilon, gain)};
}

}  // namespace zeropar
