#pragma once

#include <type_traits>

#include "zeropar/ops/vector_parameter.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

struct Matrix {
  Index rows, columns;

  /// For a map of the matrix with the vector.
  kernels::MapLayout layout() const {
    const Shape shape{rows, columns};
    const kernels::Strides dense = kernels::strides_of(shape, 2);
    return kernels::MapLayout::of(shape,
                                  std::array{dense, dense, kernels::strides_of({columns}, 2)});
  }
};

/// `x` as a matrix with one column for each local element of a vector or scalar parameter.
template <Backend B, Real T, class P>
Matrix columns_for(const Tensor<B, T, P>& x, Parameter vector, const char* operation) {
  static_assert(!std::is_same_v<P, Partial>,
                "zeropar: a bias or scale got a Partial input, which is only a part of a sum; "
                "redistribute<Replicate> it first");

  if (vector->shape.elements() == 1 && !vector->split_dim) return {x.size(), 1};
  require(x.shape().dims() > 0 && vector->shape == Shape{x.shape()[feature]}, operation, ": ",
          vector->name, " is ", vector->shape, ", but needs one value, or one for each feature of ",
          x.shape());
  require_features_apart(x.context(), x.shape(), vector->name);
  if constexpr (!std::is_same_v<P, Shard<feature>>) require_whole_features(x, vector->name);
  return {x.rows(), x.columns()};
}

}  // namespace detail

/// Returns x + bias for x[..., features], which cannot be `Partial`. The bias has either one value
/// or one per feature. Throws on a bias of another size, and on a `Scalar`.
template <Backend B, Real T, class P>
Tensor<B, T, P> add_bias(const Tensor<B, T, P>& x, Parameter bias) {
  Context<B>& context = x.context();
  detail::require_no_scalar(x.shape(), "add_bias");
  const detail::Matrix m = detail::columns_for(x, bias, "add_bias");
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient() || bias->trainable);
  const detail::VectorParameter<B, T> vector(context, bias, P::placement);
  const Buffer b = vector.value();
  context.run(detail::kernels::map_values(detail::functions::Sum{}, m.layout(), y.data(), x.data(),
                                          b.data<T>()));

  context.on_backward(y.node(), bias, [=, &context, input = x.node()](const Buffer& dy) {
    context.template add_gradient<T>(*input, dy, m.rows * m.columns);
    if (!bias->trainable) return;
    vector.write_gradient([&](GradientTarget<float> db) {
      context.run(detail::kernels::ColumnSum<T>{db.data, dy.data<T>(), nullptr, m.rows, m.columns,
                                                db.accumulate});
    });
  });
  return y;
}

/// Returns x * gain, where the gain has either one value or one per feature. x is a `Scalar`, or
/// any tensor that `add_bias` takes.
template <Backend B, Real T, class P>
Tensor<B, T, P> scale(const Tensor<B, T, P>& x, Parameter gain) {
  Context<B>& context = x.context();
  const detail::Matrix m = detail::columns_for(x, gain, "scale");
  const detail::VectorParameter<B, T> vector(context, gain, P::placement);
  const auto times_factor = [=, &context](T* to, const T* from) {
    const Buffer f = vector.value();
    context.run(detail::kernels::map_values(detail::functions::Product{}, m.layout(), to, from,
                                            f.data<T>()));
  };
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient() || gain->trainable);
  times_factor(y.data(), x.data());

  context.on_weight_backward(y.node(), gain, [=, &context, saved = x.buffer()](const Buffer& dy) {
    vector.write_gradient([&](GradientTarget<float> df) {
      context.run(detail::kernels::ColumnSum<T>{df.data, dy.data<T>(), saved.template data<T>(),
                                                m.rows, m.columns, df.accumulate});
    });
  });
  if (x.needs_gradient()) {
    context.on_backward(y.node(), [=, &context, input = x.node()](const Buffer& dy) {
      const Buffer dx = context.template allocate<T>(m.rows * m.columns);
      times_factor(dx.data<T>(), dy.data<T>());
      context.template add_gradient<T>(*input, dx, m.rows * m.columns);
    });
  }
  return y;
}

}  // namespace zeropar
