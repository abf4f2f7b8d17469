#pragma once

#include <type_traits>

#include "zeropar/backend/portable/arithmetic.hpp"
#include "zeropar/backend/portable/rows.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// Records y = a + b for backward: both inputs share the gradient of the sum.
template <Backend B, Real T, class P, class Q>
void record_sum(const NodeRef& y, const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  static_assert(std::is_same_v<P, Q>,
                "zeropar: the two sides of a sum have different placements; redistribute one of "
                "them, or end a ColWise layer with GatherOutput or a RowWise layer");
  require(a.shape() == b.shape(), "add: the shapes ", a.shape(), " and ", b.shape(), " differ");
  Context<B>& context = a.context();
  context.on_backward(
      y, [&context, left = a.node(), right = b.node(), size = a.size()](const Buffer& dy) {
        context.template add_gradient<T>(*left, dy, size);
        context.template add_gradient<T>(*right, dy, size);
      });
}

}  // namespace detail

/// Both sides need the same shape and placement. Two `Partial`s add up with no communication.
/// Throws if the shapes differ.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> operator+(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  Tensor<B, T, P> y(a.context(), a.shape(), a.needs_gradient() || b.needs_gradient());
  detail::record_sum(y.node(), a, b);
  a.context().run(detail::kernels::Add<T>{y.data(), a.data(), b.data(), a.size()});
  return y;
}

/// Each element times a constant, in any shape and placement.
template <Backend B, Real T, class P>
Tensor<B, T, P> operator*(float factor, const Tensor<B, T, P>& x) {
  Context<B>& context = x.context();
  const Index size = x.size();
  Tensor<B, T, P> y(context, x.shape(), x.needs_gradient());
  context.run(detail::kernels::Scale<T>{{}, y.data(), x.data(), size, factor});
  context.on_backward(y.node(), [=, &context, input = x.node()](const Buffer& dy) {
    const Buffer dx = context.reuse(dy, size * bytes_of<T>);
    context.run(detail::kernels::Scale<T>{{}, dx.data<T>(), dy.data<T>(), size, factor});
    context.template add_gradient<T>(*input, dx, size);
  });
  return y;
}

template <Backend B, Real T, class P>
Tensor<B, T, P> operator*(const Tensor<B, T, P>& x, float factor) {
  return factor * x;
}

/// Times the reciprocal.
template <Backend B, Real T, class P>
Tensor<B, T, P> operator/(const Tensor<B, T, P>& x, float divisor) {
  return (1.0F / divisor) * x;
}

/// As `+`, of the negative.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> operator-(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  return a + (-1.0F * b);
}

template <Backend B, Real T, class P>
Tensor<B, T, P> operator-(const Tensor<B, T, P>& x) {
  return -1.0F * x;
}

/// Element by element, in one placement that is not `Partial`. Throws on two shapes or `Scalar`s.
template <Backend B, Real T, class P, class Q>
Tensor<B, T, P> operator*(const Tensor<B, T, P>& a, const Tensor<B, T, Q>& b) {
  static_assert(std::is_same_v<P, Q> && !P::placement.summed(),
                "zeropar: the two sides of a product need one placement, which is not Partial; "
                "redistribute them first");
  detail::require(a.shape() == b.shape(), "multiply: the shapes ", a.shape(), " and ", b.shape(),
                  " differ");
  detail::require_no_scalar(a.shape(), "a product");
  using Multiply = detail::kernels::Multiply<T>;
  Context<B>& context = a.context();
  Tensor<B, T, P> y(context, a.shape(), a.needs_gradient() || b.needs_gradient());
  context.run(Multiply{{}, y.data(), a.data(), b.data(), a.size()});

  context.on_backward(y.node(), [&context, a, b](const Buffer& dy) {
    const auto pass_to = [&](const auto& side, const auto& other) {
      if (!side.needs_gradient()) return;
      const Buffer dx = context.template allocate<T>(side.size());
      context.run(Multiply{{}, dx.data<T>(), dy.data<T>(), other.data(), side.size()});
      context.template add_gradient<T>(*side.node(), dx, side.size());
    };
    pass_to(a, b);
    pass_to(b, a);
  });
  return y;
}

/// x summed over one dimension, which it loses: `seq`, `feature` or any other but the samples'. x
/// is not sharded. Throws for `seq` under context parallelism.
template <Backend B, Real T, class P>
Tensor<B, T, P> sum(const Tensor<B, T, P>& x, int dim) {
  static_assert(!P::placement.sharded(),
                "zeropar: a sum over one dimension got a sharded input; redistribute<Replicate> it "
                "first");
  using SumAlong = detail::kernels::SumAlong<T>;
  Context<B>& context = x.context();
  const int summed = x.shape().resolve(dim);
  detail::require(summed > 0, "sum: dimension 0 of ", x.shape(),
                  " holds the samples, of which a rank has only some; use sum(x) or a loss");
  if (summed == seq) context.require_whole_sequences("sum", x.shape());
  Shape shape;
  for (int d = 0; d < x.shape().dims(); ++d) {
    if (d != summed) shape.push_back(x.shape()[d]);
  }
  const Shape local = x.local_shape();
  const Index outer = local.before(summed), extent = local[summed], inner = local.after(summed);
  Tensor<B, T, P> y(context, shape, x.needs_gradient());
  context.run(SumAlong{{}, y.data(), x.data(), outer, extent, inner, false});

  context.on_backward(y.node(), [=, &context, input = x.node(), size = x.size()](const Buffer& dy) {
    const Buffer dx = context.template allocate<T>(size);
    context.run(SumAlong{{}, dx.data<T>(), dy.data<T>(), outer, extent, inner, true});
    context.template add_gradient<T>(*input, dx, size);
  });
  return y;
}

}  // namespace zeropar
