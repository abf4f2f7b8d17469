#pragma once

#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/ops/norm.hpp"

namespace zeropar {

/// Returns (x - mean) / sqrt(variance + epsilon) * weight + bias, over the last dimension. The
/// result has the placement of x, which must not be `Partial` or split on features. Throws unless
/// the weight and the bias have one value per feature.
template <Backend B, Real T, class P>
Tensor<B, T, P> layer_norm(const Tensor<B, T, P>& x, Parameter weight, Parameter bias,
                           float epsilon) {
  detail::check_norm_input(x, weight, "layer_norm");
  detail::check_norm_input(x, bias, "layer_norm");
  Context<B>& context = x.context();
  const detail::VectorParameter<B, T> gains(context, weight, P::placement);
  const detail::VectorParameter<B, T> shifts(context, bias, P::placement);
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient() || weight->trainable || bias->trainable);
  const Index rows = x.rows();
  const Index columns = x.columns();
  const Buffer standard = context.template allocate<T>(rows * columns);  // kept in place of x
  const Buffer inverses = context.template allocate<float>(rows);
  const Buffer w = gains.value();
  const Buffer b = shifts.value();
  context.run(detail::kernels::LayerNormForward<T>{{},
                                                   y.data(),
                                                   standard.data<T>(),
                                                   inverses.data<float>(),
                                                   x.data(),
                                                   w.data<T>(),
                                                   b.data<T>(),
                                                   rows,
                                                   columns,
                                                   epsilon});

  const auto column_sums = [&](const detail::VectorParameter<B, T>& vector, const Buffer& factors) {
    return [=, &context](const Buffer& dy) {
      vector.write_gradient([&](GradientTarget<float> d) {
        context.run(detail::kernels::ColumnSum<T>{d.data, dy.data<T>(), factors.data<T>(), rows,
                                                  columns, d.accumulate});
      });
    };
  };
  // Not deferred by a schedule, which would keep two activations for two small sums.
  context.on_backward(y.node(), weight,
                      [weight, sums = column_sums(gains, standard)](const Buffer& dy) {
                        if (weight->trainable) sums(dy);
                      });
  context.on_backward(y.node(), bias, [bias, sums = column_sums(shifts, {})](const Buffer& dy) {
    if (bias->trainable) sums(dy);
  });
  if (!x.needs_gradient()) return y;
  context.on_backward(y.node(), [=, &context, input = x.node()](const Buffer& dy) {
    const Buffer current = gains.value();
    const GradientTarget<T> dx = context.template gradient<T>(*input, rows * columns);
    context.run(detail::kernels::LayerNormBackward<T>{{},
                                                      dx.data,
                                                      dy.data<T>(),
                                                      standard.data<T>(),
                                                      inverses.data<float>(),
                                                      current.data<T>(),
                                                      rows,
                                                      columns,
                                                      dx.accumulate});
  });
  return y;
}

}  // namespace zeropar
